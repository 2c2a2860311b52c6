"""Compiled models, and whatever else is slow to make, on disk. Each can be made again."""

import hashlib
import logging
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from calibration.files import write_atomically

log = logging.getLogger(__name__)
MAX_ENTRIES = 24


def cache_dir() -> Path:
    if named := os.environ.get("LEAFSCOUT_CACHE_DIR"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "leafscout"


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "big")


class CacheEntry:
    """`made_from` is everything that would make it stale."""

    def __init__(self, label: str, *made_from: str | bytes) -> None:
        digest = hashlib.sha256()
        for part in made_from:
            digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
        self.path = cache_dir() / f"{label}-{digest.hexdigest()[:24]}.compiled"

    def get(self, make: Callable[[], bytes]) -> bytes:
        """The stored bytes if they are whole, or else new ones."""
        with suppress(OSError), self.path.open("rb") as file:
            checksum, content = file.read(4), file.read()
            if content and checksum == _checksum(content):
                with suppress(OSError):
                    self.path.touch()
                return content
            log.warning("%s is damaged: making it again", self.path)
        content = make()
        try:
            write_atomically(self.path, _checksum(content) + content)
            by_last_use = sorted(self.path.parent.glob("*.compiled"), key=lambda path: path.stat().st_mtime)
            for old in by_last_use[:-MAX_ENTRIES]:
                if old != self.path:  # A clock that was set back makes the new entry look old.
                    old.unlink(missing_ok=True)
        except OSError as error:
            log.warning("Cannot cache %s (%s): set LEAFSCOUT_CACHE_DIR", self.path.name, error)
        return content

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()
