"""Any kind of model that `build` takes, from its checkpoint."""

import hashlib
from pathlib import Path
from typing import TypeAlias

from ultralytics.nn.tasks import DetectionModel

from calibration.files import as_text
from engines.models.checkpoint import is_classifier, load_checkpoint, read_checkpoint
from engines.models.classifier import Classifier, load_classifier
from engines.models.texture import TextureNet, load_texture

Model: TypeAlias = DetectionModel | Classifier | TextureNet


def load_model(path: Path) -> Model:
    content = read_checkpoint(path)
    if not is_classifier(content):
        return load_checkpoint(path)
    return (load_texture if content.get("model") == TextureNet.architecture else load_classifier)(
        path, content
    )


def task_of(model: Model) -> str:
    return "detect" if isinstance(model, DetectionModel) else "classify"


def labels_of(model: Model) -> list[str]:
    names = model.names
    return [names[index] for index in sorted(names)] if isinstance(names, dict) else list(names)


def source_of(path: Path) -> dict[str, str]:
    """Where the weights came from, for the bundle's provenance."""
    return {"weights": as_text(path.name), "weights_sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
