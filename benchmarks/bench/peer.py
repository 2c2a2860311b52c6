"""Ultralytics on the same weights, through its fastest export for this machine."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np

from calibration.dataset import Dataset, Sample
from calibration.writer import write_yolo
from engines import Detections
from engines.models.checkpoint import load_checkpoint
from engines.runtime.cache import cache_dir
from engines.runtime.manifest import DEFAULT_IOU


def export_peer(weights: Path, size: tuple[int, int], photos: Sequence[Path], gpu: bool) -> Path:
    """Its INT8 export at a width and height, calibrated on `photos`. Kept, since it takes minutes."""
    import ultralytics
    from ultralytics.engine.exporter import Exporter

    digest = hashlib.sha256(f"{ultralytics.__version__} {size}".encode())
    for path in (weights, *photos):
        digest.update(path.read_bytes())
    # Ultralytics tells an export's format by its name.
    target = cache_dir() / "peer" / f"{digest.hexdigest()[:16]}{'.engine' if gpu else '_openvino_model'}"
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    # Reading a dataset makes it download a font.
    with (
        tempfile.TemporaryDirectory(dir=target.parent) as folder,
        mock.patch("ultralytics.data.utils.check_font"),
    ):
        model = load_checkpoint(weights)
        model.pt_path, model.task = str(Path(folder) / "peer.pt"), "detect"
        samples = [Sample(photo, np.empty((0, 4), np.float32), np.empty(0, int)) for photo in photos]
        calibration = Dataset(
            photos[0].parent, tuple(model.names.values()), {"train": samples, "val": samples}
        )
        settings = {
            "format": "engine" if gpu else "openvino",
            "device": 0 if gpu else "cpu",
            "quantize": 8,
            "batch": 1,
            "imgsz": size[::-1],
            "data": str(write_yolo(calibration, Path(folder) / "data")),
        }
        model.args = {"data": settings["data"]} | model.args  # Our own checkpoints name no dataset.
        shutil.move(Exporter(overrides=settings)(model=model), target)
    return target


class Peer:
    """`YOLO.predict`, in the shape of a `Detector`."""

    precision = "peer"

    def __init__(
        self, export: Path, size: tuple[int, int], conf: float, gpu: bool, iou: float = DEFAULT_IOU
    ) -> None:
        from ultralytics import YOLO

        self.conf = conf
        self._model = YOLO(str(export), task="detect")
        self._settings = {"imgsz": size[::-1], "iou": iou, "device": 0 if gpu else "cpu", "verbose": False}

    def __call__(self, frame: np.ndarray) -> Detections:
        (result,) = self._model.predict(frame, conf=self.conf, **self._settings)
        rows = result.boxes.data.cpu().numpy()
        names, size = tuple(result.names.values()), (frame.shape[1], frame.shape[0])
        return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), names, size, result.speed)

    def stream(self, frames: Iterable[np.ndarray]) -> Iterator[Detections]:
        return map(self, frames)
