"""A neural classifier's recipe. The defaults are the transfer-learning paper's, where it gives one."""

from typing import Literal

from pydantic import Field, field_validator, model_validator

from engines.models.catalogue import ARCHITECTURES, least_side, usual_side
from engines.training.base import BaseRecipe, Count, Share


class ClassifierRecipe(BaseRecipe):
    named_weights = ("imagenet", "none")

    model: str
    """lddta, or a backbone such as efficientnet_b0"""
    weights: str = Field(min_length=1)
    """a .safetensors or .pt file to start from; imagenet (timm's, fetched once); or none"""

    imgsz: int = Field(0, ge=0, le=4096)
    """the input's side, in pixels; 0 for the papers' (224; 299 for inception_v3, 256 for lddta)"""
    epochs: int = Field(100, ge=1, le=100_000)
    """passes over the training photos"""
    batch: int = Field(32, ge=2, le=4096)
    """images in a batch"""
    optimizer: Literal["SGD", "Adam", "AdamW", "NAdam"]
    """SGD, Adam, AdamW or NAdam"""
    lr: float = Field(0.001, gt=0, le=1)
    """the highest learning rate"""
    momentum: float = Field(0.9, gt=0, lt=1)
    """SGD's momentum, or the others' first beta"""
    weight_decay: Share = 0.0
    """weight decay"""
    schedule: Literal["plateau", "cosine", "constant"] = "plateau"
    """plateau (halve the rate after 3 epochs with no lower validation loss), cosine or constant"""
    warmup_epochs: float = Field(0, ge=0)
    """epochs over which the rate rises"""
    patience: Count = 5
    """stop after this many epochs with no lower validation loss; 0 never stops early"""
    dropout: float = Field(0.2, ge=0, lt=1)
    """dropout before the output layer"""
    label_smoothing: float = Field(0, ge=0, lt=1)
    """the share of each label that is spread over all the classes"""
    bfloat16: bool = True
    """train in bfloat16 where the processor has it natively"""

    flip: bool = True
    """mirror photos, both ways"""
    any_way_up: bool = False
    """turn photos by right angles, besides mirroring them"""
    rotate: float = Field(15, ge=0, le=180)
    """turn photos by up to this many degrees, either way"""
    crop: float = Field(0.2, ge=0, lt=1)
    """cut away up to this share of a photo's side"""
    jitter: float = Field(0.2, ge=0, lt=1)
    """change brightness, contrast and saturation by up to this share"""
    bars: Share = 0.0
    """the chance that a photo is shown as an oblong frame is: smaller, between grey bars"""

    @field_validator("model")
    @classmethod
    def _known(cls, value: str) -> str:
        if value not in ARCHITECTURES:
            raise ValueError(f"choose from {', '.join(ARCHITECTURES)}")
        return value

    @model_validator(mode="after")
    def _large_enough(self) -> "ClassifierRecipe":
        if self.side < least_side(self.model):
            raise ValueError(f"{self.model} needs an imgsz of at least {least_side(self.model)}")
        return self

    @property
    def side(self) -> int:
        return self.imgsz or usual_side(self.model)
