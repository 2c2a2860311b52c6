"""The texture pipeline's small network, and its checkpoint: plain values and tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from calibration.errors import LeafscoutError
from calibration.files import atomic_writer
from engines.models.checkpoint import read_checkpoint
from engines.runtime.texture import STATISTICS

VERSION = 1


class TextureNet(nn.Module):
    """`network` gives logits for the statistics, once each is scaled from `low` and `high` to 0 and 1.

    The choice of statistics and the PCA are linear, so they are part of its first layer.
    """

    architecture = "texture"

    def __init__(
        self, names: Sequence[str], low: Sequence[float], high: Sequence[float], hidden: int = 15
    ) -> None:
        super().__init__()
        self.names, self.low, self.high = tuple(names), tuple(map(float, low)), tuple(map(float, high))
        self.network = nn.Sequential(
            nn.Linear(len(STATISTICS), hidden), nn.Sigmoid(), nn.Linear(hidden, len(self.names))
        )


def save_texture(path: Path, model: TextureNet) -> None:
    kind = {"task": "classify", "version": VERSION, "model": model.architecture}
    ranges = {"low": list(model.low), "high": list(model.high)}
    with atomic_writer(path) as file:
        torch.save(
            {**kind, **ranges, "names": list(model.names), "weights": model.network.state_dict()}, file
        )


def load_texture(path: Path, content: Mapping[str, Any] | None = None) -> TextureNet:
    """`content` saves reading the file again."""
    content = read_checkpoint(path) if content is None else content
    wanted = "Give weights/best.pt of a texture model's training run."
    if not isinstance(content, Mapping) or content.get("model") != TextureNet.architecture:
        raise LeafscoutError(f"{path} is not a texture model's checkpoint. {wanted}")
    if content.get("version") != VERSION:
        raise LeafscoutError(f"{path} is from another version of Leafscout. Upgrade, or train it again.")
    try:
        weights = content["weights"]
        model = TextureNet(content["names"], content["low"], content["high"], len(weights["0.bias"]))
        model.network.load_state_dict(weights)
        ranges = torch.tensor([model.low, model.high]).view(2, len(STATISTICS))
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise LeafscoutError(f"{path} is damaged. {wanted}") from error
    finite = all(tensor.isfinite().all() for tensor in (ranges, *model.parameters()))
    if not finite or (ranges[0] >= ranges[1]).any():
        raise LeafscoutError(f"{path} has weights or ranges that no training gives. {wanted}")
    return model.eval().requires_grad_(False)
