"""A photo, or a folder of them."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path

from calibration.errors import LeafscoutError
from calibration.images import IMAGE_SUFFIXES, list_images, read_ahead
from edge.frame import Frame
from edge.sources.source import FileSource

log = logging.getLogger(__name__)


def open_photos(path: Path) -> FileSource:
    paths = list_images(path) if path.is_dir() else [path]
    if not paths:
        raise LeafscoutError(
            f"{path} holds no photos ({', '.join(sorted(IMAGE_SUFFIXES))}): for a video, name the file"
        )
    return FileSource(str(path), _frames(paths))


def _frames(paths: list[Path]) -> Iterator[Frame]:
    """One bad photo does not cost the others their results."""
    faults = []
    for index, (path, decoded) in enumerate(zip(paths, read_ahead(paths), strict=True)):
        try:
            image = decoded.result()
        except (LeafscoutError, OSError) as error:
            if len(paths) == 1:
                raise LeafscoutError(str(error)) from None
            log.warning("Skipping a photo: %s", error)
            faults.append(str(error))
        else:
            yield Frame(image, index, time.monotonic(), float(index), photo=path)
    if faults:
        raise LeafscoutError(
            f"{len(faults)} of {len(paths)} photos could not be read; the first: {faults[0]}"
        )
