"""The neural classifiers, and their checkpoint: plain values and tensors, with no pickled layer."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from calibration.errors import LeafscoutError
from calibration.files import atomic_writer
from engines.models.catalogue import ARCHITECTURES, BACKBONES, least_side, usual_side
from engines.models.checkpoint import is_classifier, read_checkpoint
from engines.models.lddta import DENSE, lddta_features
from engines.models.pretrained import from_the_hub

__all__ = ["BACKBONES", "Classifier", "is_classifier", "load_classifier", "save_classifier"]

VERSION = 1
MAX_SIDE = 4096


class Backbone(nn.Module):
    """A timm network's convolutions, averaged over the image."""

    def __init__(self, architecture: str, pretrained: bool = False) -> None:
        super().__init__()
        try:
            import timm
        except ImportError as error:
            raise LeafscoutError(f"{architecture} needs timm: pip install 'leafscout[train]'") from error
        create: Any = from_the_hub if pretrained else timm.create_model
        self.timm = create(BACKBONES[architecture], num_classes=0)
        if architecture.startswith("vgg"):
            del self.timm.pre_logits  # Its two dense layers: 120 million weights.

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return nn.functional.adaptive_avg_pool2d(self.timm.forward_features(images), 1).flatten(1)


class Classifier(nn.Module):
    """From RGB images of 0 to 1 to class logits. `network` is what follows the normalisation."""

    def __init__(
        self, architecture: str, names: Sequence[str], imgsz: int | None = None, dropout: float = 0
    ) -> None:
        super().__init__()
        self.architecture, self.names = architecture, tuple(names)
        self.imgsz = imgsz or usual_side(architecture)
        self.fixed_size = architecture == "lddta"
        if self.fixed_size:
            features, width = lddta_features(self.imgsz), DENSE
            self.mean, self.std = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
        else:
            features = Backbone(architecture)
            width = features.timm.num_features
            self.mean, self.std = (tuple(features.timm.pretrained_cfg[key]) for key in ("mean", "std"))
        # timm starts a head of few classes so wide that its first gradients wreck the pretrained weights.
        head = nn.Linear(width, len(self.names))
        nn.init.normal_(head.weight, std=0.01)
        nn.init.zeros_(head.bias)
        self.network = nn.Sequential(OrderedDict(features=features, dropout=nn.Dropout(dropout), head=head))
        for name, values in (("_mean", self.mean), ("_std", self.std)):
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1), persistent=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network((images - self._mean) / self._std)

    def as_checkpoint(self) -> dict[str, Any]:
        """A copy, in half precision but for the vectors: a running variance can outgrow that."""
        weights = {
            name: tensor.to("cpu", torch.half if tensor.ndim > 1 else tensor.dtype, copy=True).contiguous()
            for name, tensor in self.network.state_dict().items()
        }
        kind = {"task": "classify", "version": VERSION, "model": self.architecture}
        return {**kind, "names": list(self.names), "imgsz": self.imgsz, "weights": weights}


def save_classifier(path: Path, model: Classifier) -> None:
    with atomic_writer(path) as file:
        torch.save(model.as_checkpoint(), file)


def load_classifier(path: Path, content: Mapping[str, Any] | None = None) -> Classifier:
    """The classifier in `path`, in eval mode and float32. `content` saves reading the file again."""
    content = read_checkpoint(path) if content is None else content
    wanted = "Give weights/best.pt of a neural classifier's training run."
    if not is_classifier(content):
        raise LeafscoutError(f"{path} is not a classifier's checkpoint. {wanted}")
    if content.get("version") != VERSION:
        raise LeafscoutError(f"{path} is from another version of Leafscout. Upgrade, or train it again.")
    architecture, names, imgsz = (content.get(key) for key in ("model", "names", "imgsz"))
    if architecture not in ARCHITECTURES:
        raise LeafscoutError(f"{path} holds a {architecture!r:.40} model. {wanted}")
    named = isinstance(names, list) and all(name and isinstance(name, str) for name in names)
    if not named or not 2 <= len(set(content["names"])) == len(content["names"]):
        raise LeafscoutError(f"{path} does not give each of its classes a name of its own. {wanted}")
    if not isinstance(imgsz, int) or not least_side(architecture) <= imgsz <= MAX_SIDE:
        raise LeafscoutError(f"{path} has no input size that {architecture} can take. {wanted}")
    model = Classifier(architecture, content["names"], imgsz)
    try:
        model.network.load_state_dict(content.get("weights"))
    except (RuntimeError, TypeError) as error:
        raise LeafscoutError(f"{path} has weights that do not fit {architecture}. {wanted}") from error
    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        raise LeafscoutError(f"{path} has NaN or infinite weights: its training diverged.")
    return model.eval().requires_grad_(False)
