"""A split's examples as batches of the very pixels that the runtime would give the network."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import torch

from calibration.dataset import Sample
from engines.runtime.evaluate import crop_classes, crops
from engines.runtime.letterbox import preprocess

log = logging.getLogger(__name__)

# The share of a device's free memory that one split may take.
ROOM = 0.25


class Photos:
    """One example for each box, which in class folders is the whole photo.

    They are decoded once and kept on the device, or else in main memory. Those that fit in neither are
    decoded for each batch, a batch ahead.
    """

    def __init__(self, samples: Sequence[Sample], side: int, device: torch.device, threads: int) -> None:
        self.side, self.device, self.threads = side, device, threads
        self._boxes = [
            sample.only(np.arange(len(sample.xyxy)) == box)
            for sample in samples
            for box in np.flatnonzero(~sample.crowds)
        ]
        self.labels = torch.as_tensor(crop_classes(samples), dtype=torch.long, device=device)
        self._kept: torch.Tensor | None = None
        size = len(self) * side * side * 3
        on_gpu = device.type == "cuda" and size < ROOM * torch.cuda.mem_get_info(device)[0]
        if on_gpu or size < ROOM * psutil.virtual_memory().available:
            kept = torch.empty(
                (len(self), side, side, 3), dtype=torch.uint8, device=device if on_gpu else "cpu"
            )
            parts = torch.arange(len(self)).split(64)
            for part, pixels in zip(kept.split(64), self._decode(parts), strict=True):
                part.copy_(pixels)
            self._kept = kept
        else:
            log.info("%.1f GB of photos would crowd the memory, so each epoch reads them again", size / 1e9)

    def __len__(self) -> int:
        return len(self._boxes)

    def _read(self, index: int) -> np.ndarray:
        (crop,) = crops(self._boxes[index])
        return preprocess(crop, (self.side, self.side))

    def _decode(self, parts: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        with ThreadPoolExecutor(self.threads) as pool:
            ahead = pool.map(self._read, parts[0].tolist())
            for following in [part.tolist() for part in parts[1:]] + [[]]:
                ready, ahead = ahead, pool.map(self._read, following)
                yield torch.from_numpy(np.concatenate(list(ready)))

    def batches(self, order: torch.Tensor, size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """RGB images of 0 to 1, as (N, 3, side, side) on the device, and their class ids."""
        kept = self._kept
        if kept is None:
            batches = self._decode(order.split(size))
        else:
            batches = (kept[part] for part in order.to(kept.device).split(size))
        for bgr, labels in zip(batches, self.labels[order].split(size), strict=True):
            yield bgr.to(self.device).flip(3).permute(0, 3, 1, 2) / 255, labels
