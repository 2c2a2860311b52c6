"""The weights that a classifier starts from."""

import logging
from pathlib import Path
from typing import Any

import torch

from calibration.errors import LeafscoutError
from engines.models.catalogue import BACKBONES
from engines.models.checkpoint import is_classifier, read_checkpoint
from engines.models.classifier import Backbone, Classifier, load_classifier
from engines.models.pretrained import origin

log = logging.getLogger(__name__)


def start_from(model: Classifier, weights: str) -> None:
    """Fill in the network's features, and its head too if the weights are of the same classes."""
    if weights == "none":
        return
    if weights != "imagenet":
        _from_file(model, Path(weights))
    elif model.architecture not in BACKBONES:
        log.info("%s has no ImageNet weights, so it starts at random", model.architecture)
    else:
        try:
            pretrained = Backbone(model.architecture, pretrained=True)
        except Exception as error:  # The hub's client has errors of many families.
            raise LeafscoutError(
                f"Cannot get the weights at {origin(BACKBONES[model.architecture])} ({error}). Connect "
                "once, which caches them, or give their file with --weights FILE"
            ) from error
        model.network.features.load_state_dict(pretrained.state_dict())


def _read(path: Path) -> Any:
    if path.suffix.lower() != ".safetensors":
        return read_checkpoint(path)
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        return load(path.read_bytes())
    except SafetensorError as error:
        raise LeafscoutError(f"{path} is cut short, or is not a safetensors file. Fetch it again") from error


def _from_file(model: Classifier, path: Path) -> None:
    content, part = _read(path), model.network.features
    if is_classifier(content):
        earlier = load_classifier(path, content)
        content = earlier.network.features.state_dict()
        if (earlier.architecture, earlier.names) == (model.architecture, model.names):
            model.network.head.load_state_dict(earlier.network.head.state_dict())
    elif isinstance(part, Backbone):
        part = part.timm
    given = content if isinstance(content, dict) else {}
    wanted = {name: own for name, own in part.state_dict().items() if own.is_floating_point()}
    for name, own in wanted.items():
        if not isinstance(found := given.get(name), torch.Tensor) or found.shape != own.shape:
            raise LeafscoutError(
                f"{path} does not hold {model.architecture}'s weights: it has no {name} of shape "
                f"{tuple(own.shape)}. Give timm's weights for that model, or best.pt of a run of it"
            )
    part.load_state_dict({name: given[name] for name in wanted}, strict=False)
