"""The two kinds of source. Each reads on a thread of its own, so that decoding overlaps with inference."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing

import numpy as np

from calibration.errors import LeafscoutError
from edge.frame import Frame

log = logging.getLogger(__name__)

MAX_VIDEO_PIXELS = 8192 * 4320
READ_AHEAD_FRAMES, READ_AHEAD_BYTES = 2, 24 << 20
SILENCE_S = 3.0
"""A camera that sends nothing for this long is opened again."""
OPEN_TIMEOUT_S = 8.0
RETRY_S = 1.0
SILENT = "no frames arrive: check the camera and its cable"
RAW_REPEAT_S, ENCODED_REPEAT_S = 5.0, 15.0
"""How long a working camera may give one picture. An encoder repeats a still scene between key frames."""

Picture = Callable[[], np.ndarray | None]
"""Gives a camera's picture as BGR, or None if it is damaged. Never called for a frame that is dropped."""
Pictures = Generator[Picture, None, None]


def check_size(width: int, height: int) -> None:
    if width * height > MAX_VIDEO_PIXELS:
        raise LeafscoutError(
            f"{width}x{height} video is over the limit of {MAX_VIDEO_PIXELS // 10**6} megapixels (8K): "
            "use a lower resolution"
        )


class Source:
    """Iterate over it for frames, or call `start` and `poll` to serve several from one thread."""

    live: bool
    repeat_s = math.inf

    def __init__(self, name: str, fps: float | None) -> None:
        self.name = name
        """Holds no password."""
        self.fps = fps
        self.fault: str | None = None
        """Why a camera gives no frames, or what could not be read of a file."""
        self.dropped = 0
        self.connections = 0
        """How many connections have given a frame that was taken."""
        self.interrupt: Callable[[], None] = lambda: None
        """Called on closing, to free a reader that is blocked."""
        self._closed = threading.Event()
        self._wake = threading.Event()
        self._reader = threading.Thread(target=self._read, name=f"read {name}", daemon=True)

    def start(self, wake: threading.Event | None = None) -> None:
        """Begin reading. `wake` is set whenever there is news."""
        self._wake = wake or self._wake
        if self._reader.ident is None:
            self._reader.start()

    def poll(self) -> Frame | None:
        """The next frame, if there is one now."""
        raise NotImplementedError

    def reopen(self) -> None:
        """Have a camera drop its connection and make a new one."""

    @property
    def ended(self) -> bool:
        return self._closed.is_set()

    def __iter__(self) -> Iterator[Frame]:
        return self.frames()

    def frames(self, patience_s: float | None = None) -> Iterator[Frame]:
        """Every frame of a file, then an error if part of it was unreadable. A camera's, until `close`.

        With `patience_s`, a camera raises if it cannot be opened at first, or is silent for that long.
        """
        self.start()
        last_s = time.monotonic()
        while True:
            self._wake.clear()
            if (frame := self.poll()) is not None:
                yield frame
                last_s = time.monotonic()
            elif self.ended:
                break
            elif patience_s is None or not self.live:
                self._wake.wait()
            elif (self.fault and not self.connections) or time.monotonic() - last_s > patience_s:
                raise LeafscoutError(f"{self.name}: {self.fault or SILENT}")
            else:
                self._wake.wait(last_s + patience_s - time.monotonic())
        if self.fault and not self.live:
            raise LeafscoutError(self.fault)

    def close(self, wait_s: float = 1.0) -> None:
        """A reader that is blocked on a silent camera is left to time out."""
        self._closed.set()
        self._wake.set()
        self.interrupt()
        if self.reading:
            self._reader.join(wait_s)

    @property
    def reading(self) -> bool:
        return self._reader.is_alive()

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self) -> None:
        raise NotImplementedError


class FileSource(Source):
    """Frames that can wait, so none is dropped. A `LeafscoutError` from `frames` becomes the fault."""

    live = False

    def __init__(self, name: str, frames: Iterable[Frame], fps: float | None = None) -> None:
        super().__init__(name, fps)
        self._frames = frames
        self._ready: deque[Frame] = deque()
        self._room = threading.Event()
        self._exhausted = False

    def poll(self) -> Frame | None:
        if not self._ready or self._closed.is_set():
            return None
        frame = self._ready.popleft()
        self._room.set()
        return frame

    @property
    def ended(self) -> bool:
        return super().ended or (self._exhausted and not self._ready)

    def close(self, wait_s: float = 1.0) -> None:
        self._closed.set()
        self._room.set()
        super().close(wait_s)

    def _read(self) -> None:
        try:
            for frame in self._frames:
                self._ready.append(frame)
                self._wake.set()
                if not self._wait_for_room(frame.image.nbytes):
                    break
        except Exception as error:
            if not self._closed.is_set():
                self.fault = _explain(error)
        finally:
            if isinstance(self._frames, Generator):
                self._frames.close()
            self._exhausted = True
            self._wake.set()

    def _wait_for_room(self, frame_bytes: int) -> bool:
        while True:
            self._room.clear()
            if self._closed.is_set():
                return False
            if len(self._ready) < READ_AHEAD_FRAMES and len(self._ready) * frame_bytes < READ_AHEAD_BYTES:
                return True
            self._room.wait()


class LiveSource(Source):
    """A camera. Keeps only the newest picture, and calls `connect` again whenever the pictures stop."""

    live = True

    def __init__(
        self,
        name: str,
        connect: Callable[[], Pictures],
        repeat_s: float = RAW_REPEAT_S,
        retry_s: float = RETRY_S,
    ) -> None:
        super().__init__(name, None)
        self.repeat_s = repeat_s
        self._reopen = False
        self._connect, self._retry_s = connect, retry_s
        self._newest: deque[tuple[Picture, int, float, int]] = deque(maxlen=1)
        self._captured = self._taken = 0
        self._started_s = time.monotonic()

    def poll(self) -> Frame | None:
        if not self._newest or self._closed.is_set():
            return None
        picture, index, captured_s, self.connections = self._newest.pop()
        try:
            image = picture()
        except Exception as error:
            log.debug("%s: a picture could not be converted: %s", self.name, _explain(error))
            image = None
        if image is None:
            return None
        self._taken += 1
        self.dropped = index + 1 - self._taken
        return Frame(image, index, captured_s, captured_s - self._started_s, live=True)

    def reopen(self) -> None:
        self._reopen = True

    def _read(self) -> None:
        connections = 0
        while not self._closed.is_set():
            before = self._captured
            try:
                self._receive(connections + 1)
            except Exception as error:
                self.fault = _explain(error)
            connections += self._captured > before
            self._wake.set()
            self._closed.wait(self._retry_s)

    def _receive(self, connection: int) -> None:
        counted_s, counted = time.monotonic(), self._captured
        self._reopen = False
        with closing(self._connect()) as pictures:
            for picture in pictures:
                if self._closed.is_set() or self._reopen:
                    return
                now = time.monotonic()
                self.fault = None
                self._newest.append((picture, self._captured, now, connection))
                self._captured += 1
                self._wake.set()
                if now - counted_s >= 2:
                    self.fps = (self._captured - counted) / (now - counted_s)
                    counted_s, counted = now, self._captured
        self.fault = "the camera ended its stream"


def _explain(error: Exception) -> str:
    if isinstance(error, LeafscoutError):
        return str(error)
    # A library's own message may quote the URL, password included.
    return getattr(error, "strerror", None) or f"reading failed with {type(error).__name__}"
