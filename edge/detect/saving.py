"""Annotated copies of photos and videos. No existing file is ever replaced."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from calibration.drawing import draw_boxes
from calibration.errors import LeafscoutError
from calibration.files import prepare_folder
from calibration.images import encode_jpeg
from edge.detect.inputs import Item
from edge.detect.remarks import Remarks, in_words
from edge.sources import Source, is_file
from engines import Detections

if TYPE_CHECKING:
    from edge.detect.video import VideoFile

MAX_WAITING = 3
MAX_STEM_BYTES = 200


class Saver:
    """Draws and encodes on a thread of its own, so that inference goes on meanwhile."""

    def __init__(self, folder: Path, specs: Sequence[str]) -> None:
        if folder.is_dir() and any(_is_folder(spec, folder) for spec in specs):
            raise LeafscoutError(f"{folder} is an input, so copies would mix with it: --save to another")
        prepare_folder(folder, "--save")
        self.folder, self.files = folder, 0
        self._video: VideoFile | None = None
        self._filming: Source | None = None
        self._worker = ThreadPoolExecutor(1, "save")
        self._waiting: deque[Future[None]] = deque()

    def add(self, item: Item, found: Detections, remarks: Remarks) -> None:
        self._waiting.append(self._worker.submit(self._save, item, found, remarks))
        if len(self._waiting) > MAX_WAITING:
            self._waiting.popleft().result()

    def close(self) -> None:
        self._waiting.append(self._worker.submit(self._end_video))
        self._worker.shutdown()
        while self._waiting:
            self._waiting.popleft().result()

    def _save(self, item: Item, found: Detections, remarks: Remarks) -> None:
        rows = zip(found.labels, found.scores, remarks, strict=True)
        captions = [f"{label} {score:.2f}{in_words(more, brief=True)}" for label, score, more in rows]
        picture = draw_boxes(item.frame.image, found.xyxy, captions, found.class_ids)
        if item.source is not self._filming:
            self._end_video()
        try:
            if item.frame.photo is None:
                self._film(item, picture)
            else:
                self._save_photo(item.frame.photo, Path(item.source.name), picture)
        except OSError as error:
            raise LeafscoutError(f"cannot save {item.name} in {self.folder}: {error.strerror}") from None

    def _save_photo(self, photo: Path, given: Path, picture: np.ndarray) -> None:
        name = Path(photo.name) if photo == given else photo.relative_to(given)
        is_jpeg = name.suffix.lower() in (".jpg", ".jpeg", ".jfif")
        content = encode_jpeg(picture, 92) if is_jpeg else cv2.imencode(name.suffix, picture)[1].tobytes()
        self._claim(name).write_bytes(content)

    def _film(self, item: Item, picture: np.ndarray) -> None:
        if self._video is None:
            from edge.detect.video import VideoFile

            stem = "camera" if item.source.live else Path(item.source.name).stem
            self._video = VideoFile(self._claim(Path(f"{stem}.mp4")), item.frame.size, item.source.fps)
            self._filming = item.source
        self._video.add(picture, item.frame.stream_s)

    def _end_video(self) -> None:
        video, self._video, self._filming = self._video, None, None
        if video is not None:
            video.close()

    def _claim(self, name: Path) -> Path:
        """A new, empty file: `a.jpg`, or else `a-2.jpg`, and so on."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        stem = name.stem.encode(errors="replace")[:MAX_STEM_BYTES].decode(errors="ignore")
        numbers = count(2)
        while True:
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                self.files += 1
                return path
            path = path.with_name(f"{stem}-{next(numbers)}{name.suffix}")


def _is_folder(spec: str, folder: Path) -> bool:
    return is_file(spec) and Path(spec).expanduser().resolve() == folder.resolve()
