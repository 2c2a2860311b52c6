"""What a build can be told."""

import math
from dataclasses import dataclass

from calibration.errors import LeafscoutError
from engines.runtime.manifest import DEFAULT_IOU, MAX_INPUT_SIDE


@dataclass(frozen=True)
class BuildOptions:
    name: str
    precisions: tuple[str, ...] = ("fp16", "int8")
    imgsz: int | None = None
    """The input's long side. By default, the one that the model was trained at."""
    frame: tuple[int, int] | None = None
    iou: float = DEFAULT_IOU
    gate: bool = True
    budget_points: float = 1.0
    calibration_images: int = 128

    def input_size(self, trained_at: int, stride: int) -> tuple[int, int]:
        """The frame's aspect ratio at the long side, each side rounded up to the model's coarsest stride."""
        long_side = self.imgsz or trained_at
        if long_side > MAX_INPUT_SIDE:
            raise LeafscoutError(f"--imgsz {long_side} is over the limit of {MAX_INPUT_SIDE}")
        frame = self.frame or (1, 1)
        long_side = math.ceil(long_side / stride) * stride
        width, height = (math.ceil(max(round(long_side * side / max(frame)), 1) / stride) for side in frame)
        return width * stride, height * stride
