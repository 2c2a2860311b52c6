"""The texture pipeline's recipe. The defaults are its paper's, where it gives one."""

from typing import Literal

from pydantic import Field

from engines.training.base import BaseRecipe, Count


class TextureRecipe(BaseRecipe):
    model: Literal["texture"]
    """texture"""
    keep: int = Field(12, ge=1, le=13)
    """how many of the 13 statistics to keep, the best ranked first"""
    components: int = Field(12, ge=1, le=13)
    """how many principal components of those the network takes, at most"""
    hidden: int = Field(15, ge=1, le=1024)
    """units in the hidden layer"""

    epochs: int = Field(1000, ge=1, le=100_000)
    """passes over the training photos"""
    batch: int = Field(64, ge=2, le=4096)
    """images in a batch"""
    optimizer: Literal["SGD", "Adam"] = "Adam"
    """SGD or Adam"""
    lr: float = Field(0.001, gt=0, le=1)
    """the learning rate"""
    patience: Count = 50
    """stop after this many epochs with no lower validation loss; 0 never stops early"""

    folds: int = Field(5, ge=0, le=20)
    """cross-validate on this many folds of train and val together; 0 or 1 for none"""
    score_test: bool = False
    """also score the network and its baselines on the test split, once nothing is left to choose"""

    def unused_keys(self) -> set[str]:
        """These change the report, and not the model."""
        return {"folds", "score_test"}
