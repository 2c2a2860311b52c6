"""What a whole process costs."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from benchmarks.bench.start import peak_mib

LEAFSCOUT = Path(sys.executable).with_name("leafscout")


class Cost(NamedTuple):
    started_s: float
    """By `time.monotonic`."""
    seconds: float
    cpu_seconds: float
    mib: float


def time_process(command: Sequence[object]) -> Cost:
    """Runs it to its end. Its messages are shown only if it fails."""
    words = [str(word) for word in command]
    with TemporaryFile() as messages:
        before, started_s, mib = os.times(), time.monotonic(), 0.0
        process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=messages)
        while process.poll() is None:
            with suppress(OSError, IndexError):
                mib = peak_mib(process.pid)
            time.sleep(0.02)
        seconds, after = time.monotonic() - started_s, os.times()
        if process.returncode:
            messages.seek(0)
            raise SystemExit(f"{' '.join(words)} failed:\n{messages.read().decode(errors='replace')}")
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(started_s, seconds, cpu_seconds, mib)
