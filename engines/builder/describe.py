"""The manifest that a model and the build's options call for, before anything is measured."""

import logging
from typing import Any

import numpy as np
from pydantic import ValidationError
from ultralytics.nn.tasks import DetectionModel

from calibration.errors import LeafscoutError, describe_invalid
from engines.builder.load import Model, labels_of, task_of
from engines.builder.options import BuildOptions
from engines.models.catalogue import least_side
from engines.models.classifier import Classifier
from engines.models.texture import TextureNet
from engines.runtime.manifest import Manifest

log = logging.getLogger(__name__)


def describe(model: Model, options: BuildOptions) -> Manifest:
    fields = {"name": options.name, "task": task_of(model), "labels": labels_of(model)}
    if isinstance(model, TextureNet):
        own = _texture(model, options)
    else:
        own = _classifier(model, options) if isinstance(model, Classifier) else _detector(model, options)
    try:
        return Manifest.model_validate(fields | {"precisions": options.precisions} | own)
    except ValidationError as error:
        raise LeafscoutError(f"a bundle cannot hold this model ({describe_invalid(error)})") from None


def _detector(model: DetectionModel, options: BuildOptions) -> dict[str, Any]:
    strides = [int(stride) for stride in model.stride]
    trained_at = int(np.max(model.args.get("imgsz") or 640))
    size = options.input_size(trained_at, max(32, *strides))
    return {"input_size": size, "strides": strides, "iou": options.iou}


def _classifier(model: Classifier, options: BuildOptions) -> dict[str, Any]:
    size, least = options.input_size(model.imgsz, 1), least_side(model.architecture)
    if model.fixed_size and size != (model.imgsz, model.imgsz):
        raise LeafscoutError(
            f"{model.architecture} takes only the {model.imgsz}x{model.imgsz} that it was trained at: leave "
            "out --imgsz and --frame. Frames of any size still work"
        )
    if max(size) < least:
        raise LeafscoutError(f"{model.architecture} needs an --imgsz of at least {least}")
    return {"input_size": [max(side, least) for side in size]}


def _texture(model: TextureNet, options: BuildOptions) -> dict[str, Any]:
    if options.imgsz or options.frame:
        raise LeafscoutError("a texture model has no input size to set: leave out --imgsz and --frame")
    if "int8" in options.precisions:
        log.info("Leaving INT8 out: a texture model has no convolution for it to speed up")
    return {
        "input_size": (len(model.low), 1),
        "features": {"low": model.low, "high": model.high},
        "precisions": [it for it in options.precisions if it != "int8"] or ["fp16"],
    }
