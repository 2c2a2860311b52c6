from contextlib import closing

import numpy as np
import pytest

from engines import LeafscoutError
from engines.runtime.head import BINS, anchor_table, decode_outputs, logit
from engines.runtime.letterbox import preprocess
from engines.runtime.tensorrt import kernels, staging
from engines.runtime.tensorrt.gpu import Gpu


@pytest.mark.parametrize("sm", [86, 87, 89])
def test_nvrtc_compiles_every_kernel(sm):
    cubin = kernels.compile_cubin(sm)
    assert cubin.startswith(b"\x7fELF") and f"sm_{sm}".encode() in cubin
    assert all(f".text.{name}\0".encode() in cubin for name in kernels.SIGNATURES)


def test_a_gpu_that_nvrtc_does_not_know_is_named():
    with pytest.raises(LeafscoutError, match=r"SM 11 \(.*gpu-architecture"):
        kernels.compile_cubin(11)


class Bench:
    """Runs one kernel at a time on pinned memory, which the host can read as it is."""

    def __init__(self):
        self.gpu = Gpu()
        self._module = self.gpu.cuda.module_from_buffer(kernels.compile_cubin(self.gpu.sm))
        self._stream = self.gpu.stream()

    def run(self, name, threads, *arguments):
        kernel = self._module.get_function(name).prepare(kernels.SIGNATURES[name])
        kernel.prepared_async_call((threads // 128 + 1, 1), (128, 1, 1), self._stream, *arguments)
        self.gpu.event().record(self._stream).synchronize()

    def close(self):
        self._module = self._stream = None
        self.gpu.close()


@pytest.fixture
def bench(machine):
    with closing(Bench()) as bench:
        yield bench


def noise(width, height):
    return np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)


def frames():
    sizes = [(1920, 1080), (1280, 720), (640, 384), (641, 385), (333, 517), (97, 31), (1, 1), (2, 900)]
    yield from (noise(*size) for size in [*sizes, (5000, 3), (7001, 3001)])
    whole = noise(1500, 1100)
    yield from (whole[100:401, 33:700], whole[7:, 5:], whole[::-1, ::2, ::-1], whole.transpose(1, 0, 2))
    random = np.random.default_rng(0)
    yield from (noise(*random.integers(1, 1300, 2)) for _ in range(8))


def test_letterbox_matches_the_reference_on_any_frame(bench):
    size = (640, 384)
    staged, pinned_at = bench.gpu.pinned(staging.capacity(size))
    image, image_at = bench.gpu.pinned(size[0] * size[1] * 3)
    for index, frame in enumerate(frames()):
        used = staging.stage(staged, frame, 0.25, size)
        # In turn as a Jetson reads it, and from memory with no byte to spare, for compute-sanitizer.
        staged_at = bench.gpu.upload(staged[:used]) if index % 3 else pinned_at
        sources = staged_at + staging.TAPS_AT, staged_at + staging.pixels_at(size)
        bench.run("letterbox", size[0] * size[1], *sources, image_at, *size)
        error = image.astype(int) - preprocess(frame, size).ravel()
        # OpenCV's own builds differ from each other in the last bit.
        assert np.abs(error).max() <= 1, frame.shape
        assert abs(error.mean()) < 0.2, frame.shape


@pytest.mark.parametrize(("frame_size", "share"), [((1920, 1080), 1 / 3), ((3840, 2160), 1 / 3)])
def test_only_the_rows_that_are_read_are_staged(frame_size, share):
    frame, size = np.zeros((*frame_size[::-1], 3), np.uint8), (640, 384)
    used = staging.stage(np.empty(staging.capacity(size), np.uint8), frame, 0.25, size)
    assert used - staging.pixels_at(size) == frame.nbytes * share


@pytest.mark.parametrize("classes", [1, 7])
def test_decode_matches_the_reference_at_any_threshold(bench, classes):
    gpu, random, table = bench.gpu, np.random.default_rng(classes), anchor_table((160, 96), [8, 16, 32])
    logits = random.normal(-2, 3, (1, classes, len(table))).astype(np.float32)
    bins = random.normal(0, 4, (1, 4 * BINS, len(table))).astype(np.float32)
    logits[0, :, 0], logits[0, :, 1], logits[0, -1, 2], bins[0, :, 3] = 4, -200, np.nan, 500
    sources = [gpu.upload(it) for it in (logits, bins, table)]
    counter_at, (count, count_at) = gpu.upload(np.zeros(1, np.int32)), gpu.pinned(4)
    found, found_at = gpu.pinned(len(table) * kernels.CANDIDATE.itemsize)
    for conf in (0.0, 0.25, 1.0, 0.9):
        threshold_at = gpu.upload(np.array([logit(conf)], np.float32))
        bench.run("decode", len(table), *sources, threshold_at, counter_at, found_at, classes, len(table))
        bench.run("hand_over", 1, counter_at, count_at)
        got = found.view(kernels.CANDIDATE)[: count.view(np.int32)[0]]
        got, wanted = got[got["anchor"].argsort()], decode_outputs(logits, bins, table, conf)
        assert got["anchor"].tolist() == wanted.anchors.tolist()
        assert got["class_id"].tolist() == wanted.class_ids.tolist()
        np.testing.assert_allclose(got["score"], wanted.scores, rtol=1e-5)
        np.testing.assert_allclose(got["xyxy"], wanted.xyxy, atol=1e-3)
