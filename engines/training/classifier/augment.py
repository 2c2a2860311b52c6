"""Augmentation of a whole batch at once, on its device, with other draws for each image."""

import math

import torch
from torch.nn import functional

from engines.runtime.letterbox import PAD_VALUE
from engines.training.classifier.recipe import ClassifierRecipe

GREY = PAD_VALUE / 255
# Resampling softens an image, and the runtime's are sharp. So this share is only mirrored and recoloured.
SHARP = 0.25
NARROWEST = 0.5  # The short side of an oblong frame, as a share of the long one.


def augment(images: torch.Tensor, recipe: ClassifierRecipe) -> torch.Tensor:
    """Square RGB images of 0 to 1: recoloured, mirrored, turned and cropped."""
    return _move(_recolour(images, recipe.jitter), recipe)


def _recolour(images: torch.Tensor, jitter: float) -> torch.Tensor:
    if not jitter:
        return images
    gains = images.new_empty(3, len(images), 1, 1, 1).uniform_(1 - jitter, 1 + jitter)
    brightness, contrast, saturation = gains
    images = torch.lerp(images.mean(1, keepdim=True), images, saturation)
    return (torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast) * brightness).clamp_(0, 1)


def _move(images: torch.Tensor, recipe: ClassifierRecipe) -> torch.Tensor:
    count, side = len(images), images.shape[-1]
    warp, turn, cut, swap, barred, narrow, shrink, upright = torch.rand(8, count, 1, device=images.device)
    mirror, shift = torch.rand(2, count, 2, device=images.device)
    warp = warp >= SHARP
    angle = warp * (2 * turn - 1) * math.radians(recipe.rotate)
    span = 1 - warp * cut * recipe.crop
    shift = (2 * shift - 1) * (1 - span)
    # Between bars, the photo either keeps its size and loses its edges, or shrinks to fit, or some of each.
    short = 1 - (barred < recipe.bars) * narrow * (1 - NARROWEST)
    span = span / (1 - shrink * (1 - short))

    cos, sin = angle.cos() * span, angle.sin() * span
    rows = torch.stack([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)], 1)
    if recipe.flip:
        rows = rows * torch.where(mirror < 0.5, -1, 1)[:, None]
    if recipe.any_way_up:
        rows = torch.where(swap[..., None] < 0.5, rows.flip(2), rows)
    # Not affine_grid, whose matrix product a GPU may round to 10 bits.
    steps = (2 * torch.arange(side, device=images.device) + 1) / side - 1
    across, down = rows[:, None, None].unbind(-1)
    grid = across * steps[:, None] + down * steps[:, None, None] + shift[:, None, None]
    moved = functional.grid_sample(images - GREY, grid, "bicubic", "zeros", align_corners=False)
    if recipe.bars:
        inside = (steps.abs() <= short)[:, None, None]
        moved *= torch.where(upright[..., None, None] < 0.5, inside, inside.transpose(2, 3))
    return moved.add_(GREY).clamp_(0, 1)
