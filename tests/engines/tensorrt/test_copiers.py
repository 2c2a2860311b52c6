import threading
from contextlib import closing

import numpy as np
import pytest

from engines.runtime.tensorrt.copiers import Copiers


@pytest.fixture
def copiers(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    with closing(Copiers()) as copiers:
        yield copiers
    assert not threads()


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "tensorrt-copier"]


@pytest.mark.parametrize(("count", "width", "shared"), [(1, 1, False), (721, 3841, True), (2, 1 << 20, True)])
def test_every_row_arrives_and_only_a_large_frame_is_shared_out(copiers, count, width, shared):
    frame = np.random.default_rng(0).integers(0, 256, (2 * count, width, 3), np.uint8)
    out = np.zeros_like(frame[1::2])
    copiers.take_rows(frame, np.arange(1, 2 * count, 2), out)
    assert np.array_equal(out, frame[1::2]) and bool(threads()) == shared


def test_a_share_that_fails_on_another_thread_is_the_callers_error(copiers):
    frame = np.zeros((800, 3840, 3), np.uint8)
    with pytest.raises(ValueError, match="output array"):
        copiers.take_rows(frame, np.arange(800), frame[1:].copy())
