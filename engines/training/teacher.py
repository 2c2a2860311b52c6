"""Knowledge from a pretrained image model, for a detector that has no pretrained weights.

The teacher looks at the very images that the detector trains on, mosaics included, so there is a new
lesson in every batch even when the photos are few. It sees only part of each batch, since it costs more
per image than the detector does.
"""

import math

import torch
from torch import nn
from torch.nn import functional

from calibration.errors import LeafscoutError
from engines.models.pretrained import from_the_hub
from engines.training.recipe import Recipe

# 14-pixel patches then line up with the detector's 16-pixel cells.
SHRINK = 14 / 16
# The share of the run after which the detector is left to fit its own task.
LEAVES_AT = 0.85


def _load(name: str) -> nn.Module:
    try:
        import timm
    except ImportError as error:
        raise LeafscoutError("A teacher needs timm: pip install 'leafscout[train]'") from error
    if not timm.is_model(name):
        raise LeafscoutError(f"teacher: timm has no model {name!r}. Try resnet18.a1_in1k, or none")
    any_size = {"dynamic_img_size": True} if name.startswith(("vit_", "deit", "eva")) else {}
    try:
        network = from_the_hub(name, **any_size)
    except Exception as error:  # The hub's client has errors of many families.
        raise LeafscoutError(
            f"Cannot get the teacher {name} from Hugging Face ({error}). "
            "Connect once, which caches it, or train with --teacher none"
        ) from error
    if not hasattr(network, "forward_intermediates"):
        raise LeafscoutError(f"teacher: {name} gives no feature maps. Try resnet18.a1_in1k, or none")
    return network.eval().requires_grad_(False)


class Teacher:
    """`projector` maps the detector's features to the teacher's. It is trained, and never shipped."""

    def __init__(self, recipe: Recipe, student_channels: int, device: torch.device) -> None:
        self.recipe = recipe
        self.network = _load(recipe.teacher).to(device)
        last = self.network.feature_info[-1]
        self.stride, channels = last["reduction"], last["num_chs"]
        self.mean, self.std = (
            torch.tensor(self.network.pretrained_cfg[key], device=device).view(1, 3, 1, 1)
            for key in ("mean", "std")
        )
        self.projector = nn.Sequential(
            nn.Conv2d(student_channels, 512, 1), nn.SiLU(), nn.Conv2d(512, channels, 1)
        ).to(device)

    def weight_at(self, epoch: int) -> float:
        progress = min(1, epoch / (LEAVES_AT * self.recipe.epochs))
        return self.recipe.teacher_weight * (1 + math.cos(math.pi * progress)) / 2

    def disagreement(self, images: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """The mean cosine distance, cell by cell, between the teacher's view and the detector's."""
        seen = math.ceil(self.recipe.teacher_share * len(images))
        size = [max(1, round(side * SHRINK / self.stride)) * self.stride for side in images.shape[2:]]
        with torch.no_grad():
            shown = (functional.interpolate(images[:seen], size, mode="bilinear") - self.mean) / self.std
            (target,) = self.network.forward_intermediates(
                shown, indices=1, norm=True, intermediates_only=True
            )
        guess = functional.interpolate(self.projector(features[:seen]), target.shape[2:], mode="bilinear")
        return 1 - functional.cosine_similarity(guess.float(), target.float()).mean()
