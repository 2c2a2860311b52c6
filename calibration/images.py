"""Finding, reading and writing photos."""

import contextlib
import os
import re
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np

from calibration.errors import LeafscoutError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"})
MAX_PIXELS = 120_000_000
MAX_BYTES = 1 << 30
_READERS, _READ_AHEAD_BYTES = 4, 160 << 20
_LITTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})
_JPEG_END = b"\xff\xd9"
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # cv2.flip's code for each EXIF orientation.
_SHRUNK = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}


class ImageError(LeafscoutError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path} {self.cause}"


class Header(NamedTuple):
    """A photo's upright size, and the EXIF orientation that makes it upright."""

    width: int
    height: int
    orientation: int


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts frame2 before frame10."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def list_files(folder: Path) -> list[Path]:
    """The files in a folder and below it, in natural order, without what systems hide or leave behind."""
    return list(_walk(folder, frozenset()))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # A link that leads back up.
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_litter(entry.name)]
    for entry in sorted(entries, key=lambda entry: natural_order(entry.name)):
        if entry.is_dir():
            yield from _walk(folder / entry.name, above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield folder / entry.name


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def list_images(folder: Path) -> list[Path]:
    """The photos in a folder and below it, in natural order."""
    return [path for path in list_files(folder) if is_image(path)]


def read_header(path: Path) -> Header:
    """A photo's size, without decoding it."""
    return _inspect(path)[0]


def read_image(path: Path, *, min_side: int | None = None) -> np.ndarray:
    """A photo as upright, 8-bit BGR.

    With `min_side`, a JPEG is shrunk while its short side keeps that many pixels, which is much faster.
    """
    header, format, pixels_start = _inspect(path)
    content = path.read_bytes()
    spare = min(header.width, header.height) / min_side if min_side and format == "JPEG" else 1
    mode = next((mode for shrink, mode in _SHRUNK.items() if shrink <= spare), cv2.IMREAD_COLOR)
    image = None
    # OpenCV 4.10 returns a whole picture for a half-written JPEG.
    if format != "JPEG" or content.rfind(_JPEG_END, pixels_start) > 0:
        with contextlib.suppress(cv2.error):
            image = cv2.imdecode(np.frombuffer(content, np.uint8), mode | cv2.IMREAD_IGNORE_ORIENTATION)
    if image is None:
        raise ImageError(path, "is damaged or cut short")
    # Which formats OpenCV turns depends on its version, but it always turns a TIFF, even when told not to.
    orientation = 1 if format == "TIFF" else header.orientation
    if orientation > 4:
        image = cv2.transpose(image)
    return cv2.flip(image, _FLIPS[orientation]) if orientation in _FLIPS else image


def read_ahead(paths: Iterable[Path]) -> Iterator[Future[np.ndarray]]:
    """`read_image` of each in order, on several cores: a large photo takes longer to decode than to infer."""
    readers, room = min(os.cpu_count() or 1, _READERS), 1
    waiting: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(readers, thread_name_prefix="decode") as pool:
        for path in paths:
            waiting.append(pool.submit(read_image, path))
            while len(waiting) >= room:
                if waiting[0].exception() is None:
                    room = 1 + min(readers, _READ_AHEAD_BYTES // waiting[0].result().nbytes)
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()


def _inspect(path: Path) -> tuple[Header, str, int]:
    """A photo's header, its format, and how many bytes the header takes."""
    try:
        size = path.stat().st_size
        if not size:
            raise ImageError(path, "is empty")
        if size > MAX_BYTES:
            raise ImageError(path, f"is over the limit of {MAX_BYTES >> 30} GiB for a photo")
        with path.open("rb") as file:
            if (image := _open(file)) is None:
                raise ImageError(path, "is damaged, or is not a JPEG, PNG, BMP, TIFF or WebP image")
            length, header = file.tell(), _header_of(image)
    except OSError as error:
        raise ImageError(path, f"cannot be read: {error.strerror}") from error
    if header.width * header.height > MAX_PIXELS:
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise ImageError(path, f"is {header.width}x{header.height}, over the limit of {limit}. Cut it up")
    return header, image.format, length


def _open(file: BinaryIO) -> Any:
    from PIL import BmpImagePlugin, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

    # Image.open has a lower size limit of its own, and Ultralytics patches it to install plugins.
    for kind in (
        JpegImagePlugin.JpegImageFile,
        PngImagePlugin.PngImageFile,
        BmpImagePlugin.BmpImageFile,
        TiffImagePlugin.TiffImageFile,
        WebPImagePlugin.WebPImageFile,
    ):
        file.seek(0)
        with contextlib.suppress(SyntaxError, OSError, ValueError):
            return kind(file)
    return None


def _header_of(image: Any) -> Header:
    from PIL import ExifTags, Image

    if image.format == "TIFF":
        tags = image.tag_v2
        width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
    else:
        # getexif would decode a whole PNG, and heed XMP, which training's reader does not.
        tags, (width, height) = Image.Exif(), image.size
        with contextlib.suppress(SyntaxError, OSError, ValueError, struct.error):
            tags.load(image.info.get("exif", b""))
    if (orientation := tags.get(ExifTags.Base.Orientation)) not in range(1, 9):
        orientation = 1
    return Header(*((height, width) if orientation > 4 else (width, height)), int(orientation))


def encode_jpeg(image: np.ndarray, quality: int = 85) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
