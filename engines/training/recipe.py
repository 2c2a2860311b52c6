"""A recipe: all that decides a training run, but for the data."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import yaml
from pydantic import Field, ValidationError, model_validator

from calibration.errors import LeafscoutError, describe_invalid
from engines.models.catalogue import ARCHITECTURES
from engines.training.base import BaseRecipe, Count, Share
from engines.training.classifier.recipe import ClassifierRecipe
from engines.training.texture.recipe import TextureRecipe

SHIPPED = Path(__file__).with_name("recipes")
MAX_BYTES = 1 << 16


class Recipe(BaseRecipe):
    """A detector's recipe."""

    task = "detect"
    named_weights = ("auto", "coco", "none")

    model: Literal["yolov3", "yolov5", "yolov8", "yolov9", "yolo11"]
    """yolov3, yolov5, yolov8, yolov9 or yolo11"""
    size: Literal["n", "s", "m", "l", "x"]
    """n, s, m, l or x (yolov9: s or m; yolov3 has one size)"""
    p2: bool = False
    """add the stride-4 head (yolov8 only)"""
    cafm: bool = False
    """add the CAFM block (yolov8 only)"""
    weights: str = Field("auto", min_length=1)
    """a .pt file to start from; coco (downloaded); auto (coco, only if you have it); or none"""

    imgsz: int = Field(640, ge=64, le=4096, multiple_of=32)
    """the side of a training image, in pixels"""
    start_imgsz: int = Field(0, ge=0, multiple_of=32)
    """begin at this side, and grow to imgsz by the last quarter of the epochs; 0 for no growth"""
    epochs: int = Field(ge=1, le=100_000)
    """passes over the training photos"""
    batch: int = Field(16, ge=2, le=4096)
    """images in a batch"""
    nominal_batch: Count = 0
    """accumulate gradients over this many images for each step; 0 steps after every batch"""
    optimizer: Literal["SGD", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "Muon"]
    """SGD, Adam, Adamax, AdamW, NAdam, RAdam or Muon"""
    lr: float = Field(gt=0, le=1)
    """the learning rate after the warm-up; it ends at a hundredth of this"""
    momentum: float = Field(0.9, gt=0, lt=1)
    """SGD's momentum, or the others' first beta"""
    weight_decay: Share = 0.0005
    """weight decay"""
    cosine: bool = False
    """lower the rate on a cosine, not a line"""
    warmup_epochs: float = Field(3, ge=0)
    """epochs over which the rate rises"""
    ema: float = Field(0.9999, ge=0, lt=1)
    """the highest decay of the weights' moving average, which is what is saved"""
    class_weight: float = Field(0.5, gt=0)
    """the weight of the class loss, beside 7.5 for the boxes' overlap"""
    bfloat16: bool = True
    """train in bfloat16 where the processor has it natively"""

    mosaic: Share = 1.0
    """the chance that an image is a mosaic of four photos"""
    mixup: Share = 0.0
    """the chance that an image is blended with another"""
    close_mosaic: Count = 10
    """final epochs with neither mosaic nor mixup; at most a third of the run"""
    scale: float = Field(0.5, ge=0, lt=1)
    """zoom by up to this share, either way"""
    any_way_up: bool = False
    """turn photos by right angles, besides mirroring them"""
    balance: bool = False
    """repeat the photos of rare classes, by the square root of how rare they are"""

    teacher: str = Field("none", min_length=1)
    """a pretrained timm model whose features the backbone learns, fetched from Hugging Face; or none"""
    teacher_weight: float = Field(8, gt=0)
    """the weight of the teacher's loss at the start; it falls on a line towards 0"""

    background_share: Share = 0.08
    """repeat the --backgrounds until they number this share of the training photos"""
    hold_out: float = Field(0.4, ge=0, lt=1)
    """the share of the --backgrounds that is never trained on, to measure false alarms"""

    fitness: Literal["map50", "map50-95", "precision-recall"] = "map50-95"
    """what picks the best epoch: map50, map50-95, or precision-recall (0.45 P + 0.45 R + 0.1 mAP50)"""
    validate_every: int = Field(1, ge=1)
    """epochs between validations; the last epoch is always validated"""

    @model_validator(mode="after")
    def _consistent(self) -> "Recipe":
        if self.model != "yolov8" and (self.p2 or self.cafm):
            raise ValueError(f"p2 and cafm belong to yolov8, so switch them off for {self.model}")
        if self.model == "yolov9" and self.size not in ("s", "m"):
            raise ValueError("yolov9 comes in the sizes s and m")
        if self.model in ("yolov3", "yolov9") and self.teacher != "none":
            raise ValueError(f"{self.model} takes no teacher, so set teacher to none")
        if self.start_imgsz == 32:
            raise ValueError("start_imgsz must be 0, or at least 64")
        return self

    def unused_keys(self) -> set[str]:
        unused = {"teacher_weight"} if self.teacher == "none" else set()
        return unused | ({"size"} if self.model == "yolov3" else set())

    def imgsz_at(self, epoch: int) -> int:
        start = min(self.start_imgsz or self.imgsz, self.imgsz)
        growing = int(0.75 * self.epochs)
        grown = epoch / growing if epoch < growing else 1
        return int(start + (self.imgsz - start) * grown) // 32 * 32

    def fitness_of(self, scores: Mapping[str, float]) -> float:
        if self.fitness == "precision-recall":
            return 0.45 * scores["precision"] + 0.45 * scores["recall"] + 0.1 * scores["map50"]
        return scores[self.fitness]


# A recipe's `model` says which kind it is.
KINDS: dict[str, type[BaseRecipe]] = {
    "detector": Recipe,
    "neural classifier": ClassifierRecipe,
    "texture classifier": TextureRecipe,
}
MODELS = {
    model: name
    for name, kind in KINDS.items()
    for model in get_args(kind.model_fields["model"].annotation) or ARCHITECTURES
}


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def find_recipe(name: str) -> Path:
    """A shipped recipe by its name, or else a file."""
    if name in shipped_recipes():
        return SHIPPED / f"{name}.yaml"
    if not Path(name).is_file():
        raise LeafscoutError(
            f"{name} is neither a file nor one of the recipes {', '.join(shipped_recipes())}"
        )
    return Path(name)


def load_recipe(path: Path, overrides: Mapping[str, Any] | None = None) -> BaseRecipe:
    """The recipe in a file, with `overrides` on top. Weights that the file names lie relative to it."""
    overrides = overrides or {}
    source = f"{path} with the flags given" if overrides else path
    settings, lines = _read_settings(path)
    settings |= overrides
    if (name := MODELS.get(settings.get("model", ""))) is None:
        raise LeafscoutError(f"{source}: model: choose from {', '.join(MODELS)}")
    kind = KINDS[name]
    for key in settings:
        if key not in kind.model_fields:
            where = f"{path}, line {lines[key]}" if key in lines else source
            likely = difflib.get_close_matches(key, kind.model_fields, 1)
            hint = f"Did you mean {likely[0]}?" if likely else "`leafscout train --help` lists the keys"
            raise LeafscoutError(f"{where}: a {name}'s recipe has no key {key!r}. {hint}")
    try:
        recipe = kind.model_validate(settings)
    except ValidationError as error:
        raise LeafscoutError(f"{source}: {describe_invalid(error)}") from error
    if (weights := getattr(recipe, "weights", "none")) in recipe.named_weights:
        return recipe
    base = Path() if "weights" in overrides else path.parent
    return recipe.model_copy(update={"weights": str((base / Path(weights).expanduser()).resolve())})


def _read_settings(path: Path) -> tuple[dict[str, str], dict[str, int]]:
    """Each key's value and line.

    Values stay text, as flags are. YAML's own typing would take 1e-4 for a word and 010 for eight.
    """
    if path.stat().st_size > MAX_BYTES:
        raise LeafscoutError(f"{path} is over {MAX_BYTES >> 10} KiB, so it is not a recipe")
    try:
        root = yaml.compose(path.read_text(encoding="utf-8-sig"), yaml.BaseLoader)
    except UnicodeDecodeError as error:
        raise LeafscoutError(f"{path} is not UTF-8 text. Save it as UTF-8") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise LeafscoutError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(root, yaml.MappingNode):
        raise LeafscoutError(f"{path} is not a recipe, which has one `key: value` to a line")
    settings: dict[str, str] = {}
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or not isinstance(value, yaml.ScalarNode):
            raise LeafscoutError(f"{where}: a recipe has one `key: value` to a line, with nothing nested")
        if key.value in settings:
            raise LeafscoutError(f"{where}: {key.value} is set twice. Keep one")
        settings[key.value] = value.value
    return settings, {key.value: key.start_mark.line + 1 for key, _ in root.value}
