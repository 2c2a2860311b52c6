"""Knowledge from a pretrained image model, for a detector that has no pretrained weights.

Each photo goes through Ultralytics' augmentation with a mask that says which of the teacher's cells each
pixel came from. So every mosaic has a lesson, and the teacher never runs again.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from ultralytics.data.augment import Compose, Mosaic
from ultralytics.data.dataset import YOLODataset

from engines.training.lessons import COMPONENTS, GRID, lessons
from engines.training.recipe import Recipe

PADDING = 255  # What Ultralytics fills a mask with. Cells are numbered from the next number.
SAMPLED_EVERY = 4  # Pixels of the mask.


class _Mosaic(Mosaic):
    def apply_semantic(self, labels: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
        """Ultralytics' own keeps only a byte of each pixel."""
        whole = np.full((2 * self.imgsz, 2 * self.imgsz), PADDING, np.int32)
        for tile in params["layout"]:
            to, source = (
                np.s_[tile[f"y1{s}"] : tile[f"y2{s}"], tile[f"x1{s}"] : tile[f"x2{s}"]] for s in "ab"
            )
            whole[to] = tile["labels_patch"]["semantic_mask"][source]
        labels["semantic_mask"] = whole
        return labels


class TracedDataset(YOLODataset):
    """Each image comes with a mask of the row of `Teacher.lessons` that each sampled pixel came from."""

    def get_image_and_label(self, index: int) -> dict[str, Any]:
        label = super().get_image_and_label(index)
        rows, columns = (np.arange(side, dtype=np.int32) * GRID // side for side in label["img"].shape[:2])
        label["semantic_mask"] = (PADDING + 1 + (index * GRID + rows[:, None]) * GRID + columns).astype(
            np.int32
        )
        return label

    def build_transforms(self, hyp: Any) -> Compose:
        transforms = super().build_transforms(hyp)
        transforms[0][0] = _Mosaic(self, self.imgsz, hyp.mosaic)
        return transforms

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = super().__getitem__(index)
        sampled = np.s_[SAMPLED_EVERY // 2 :: SAMPLED_EVERY]
        item["semantic_mask"] = torch.from_numpy(item["semantic_mask"][sampled, sampled] - PADDING)
        return item


class Teacher:
    """`projector` maps the detector's features to the teacher's. It is trained, and never shipped."""

    def __init__(self, recipe: Recipe, student_channels: int, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        self.projector = nn.Sequential(
            nn.Conv2d(student_channels, 256, 1), nn.SiLU(), nn.Conv2d(256, COMPONENTS, 1)
        ).to(device)

    def study(self, photos: Sequence[Path], bfloat16: bool = False) -> None:
        cells = lessons(self.recipe.teacher, photos, self.device, bfloat16).flatten(0, 1)
        self.lessons = functional.pad(cells, (0, 0, 1, 0)).to(self.device)  # Padding gets a row of zeros.

    def weight_at(self, epoch: int) -> float:
        return self.recipe.teacher_weight * (1 - epoch / self.recipe.epochs)

    def disagreement(self, origins: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """The mean cosine distance between the teacher's view and the detector's, outside the padding."""
        guess = self.projector(features)
        seen = functional.embedding(origins, self.lessons).permute(0, 3, 1, 2).float()
        target = functional.adaptive_avg_pool2d(seen, guess.shape[2:])
        shown = functional.adaptive_avg_pool2d((origins > 0).float(), guess.shape[2:])
        return (shown * (1 - functional.cosine_similarity(guess, target))).sum() / shown.sum().clamp(min=1)
