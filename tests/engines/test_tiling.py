from concurrent.futures import Future
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.tiling import close_ups, measure, mosaics, shuffled
from calibration.images import read_image
from calibration.reader import read_dataset
from engines import Detections, Detector, LeafscoutError
from engines.runtime.tiling import TiledDetector, grid


class Blobs:
    """Finds white patches, but like a network misses those that shrinking to 64 px would erase."""

    depth, iou = 2, 0.7
    bundle = SimpleNamespace(manifest=SimpleNamespace(task="detect", input_size=(64, 64)))

    def __call__(self, frame):
        stats = cv2.connectedComponentsWithStats(np.ascontiguousarray(frame[..., 0]))[2][1:, :4]
        stats = stats[stats[:, 2:].min(axis=1) * 64 / max(frame.shape[:2]) >= 3].astype(np.float32)
        stats[:, 2:] += stats[:, :2]
        scores, timing_ms = np.full(len(stats), 0.6, np.float32), {"inference": 1.0, "postprocess": 0.0}
        return Detections(stats, scores, np.zeros(len(stats), int), ("blob",), frame.shape[1::-1], timing_ms)

    def submit(self, frame):
        future = Future()
        future.set_result(self(frame))
        return future


def painted(*boxes):
    frame = np.zeros((400, 640, 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        frame[y1:y2, x1:x2] = 255
    return frame


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(200, 2000), st.floats(0, 0.5))
def test_tiles_cover_the_frame_with_their_overlap(width, height, side, overlap):
    tiles = np.array(grid((width, height), (side, side), overlap))
    for axis, extent in enumerate((width, height)):
        starts, ends = np.unique(tiles[:, axis]), np.unique(tiles[:, axis + 2])
        assert (starts[0], ends[-1]) == (0, extent)
        assert (ends - starts == min(side, extent)).all()
        assert (ends[:-1] - starts[1:] >= overlap * side - 1).all()


sides = st.integers(8, 90) | st.integers(90, 380)


@settings(max_examples=100)
@given(st.integers(0, 630), st.integers(0, 390), sides, st.floats(0.6, 1.6))
def test_an_object_of_any_size_anywhere_gives_one_true_box(x, y, side, aspect):
    box = [x, y, min(x + side, 640), min(y + max(round(side * aspect), 8), 400)]
    width, height = box[2] - x, box[3] - y
    assume(max(width, height) < 3 * min(width, height))
    assert TiledDetector(Blobs(), "on")(painted(box)).xyxy.tolist() == [pytest.approx(box, abs=2)]


def test_close_neighbours_stay_apart_and_frames_stay_in_order():
    row = [[x, 70, x + 12, 82] for x in range(0, 620, 14)]
    frames = [painted(*row), painted(), painted(row[5])]
    assert not len(TiledDetector(Blobs(), "off")(frames[0]))
    tiled = TiledDetector(Blobs(), "on")
    results = list(tiled.stream(frames))
    assert [sorted(found.xyxy.tolist()) for found in results] == [row, [], [row[5]]]
    assert results[1].size == (640, 400)
    assert results[1].timing_ms["inference"] == len(tiled.windows((640, 400)))


@pytest.mark.parametrize(
    ("size", "tiled"),
    [((1920, 1080), False), ((2560, 1440), False), ((3840, 2160), True), ((3000, 4000), True)],
)
def test_auto_tiles_only_large_frames(size, tiled):
    assert (len(TiledDetector(Blobs()).windows(size)) > 1) == tiled


@pytest.mark.parametrize(("others", "tiled"), [(0, False), (1, False), (2, True)])
def test_auto_stops_at_a_close_up_unless_tiles_show_more(monkeypatch, others, tiled):
    monkeypatch.setattr("engines.runtime.tiling.AUTO_MIN_PIXELS", 1)
    boxes = [[20, 20, 200, 200], [300, 50, 320, 70], [500, 300, 520, 320]][: 1 + others]
    speck = [400, 200, 406, 206]
    detector = TiledDetector(Blobs())
    found = detector(painted(*boxes, speck))
    assert sorted(found.xyxy.tolist()) == sorted(boxes + [speck] * tiled)
    assert (found.timing_ms["inference"] == len(detector.windows((640, 400)))) == tiled


def test_a_failed_tile_fails_the_frame():
    class Faulty(Blobs):
        def submit(self, frame):
            if frame.any():
                return super().submit(frame)
            (future := Future()).set_exception(LeafscoutError("the GPU fell off"))
            return future

    with pytest.raises(LeafscoutError, match="fell off"):
        TiledDetector(Faulty(), "on")(painted((0, 0, 20, 20)))


def test_real_photos_keep_their_recall(shared):
    with Detector("strawberry") as detector:
        samples = shuffled(read_dataset(shared / "data/strawberry").for_labels(detector.labels).split("val"))[
            :45
        ]
        alone = measure(detector, ((read_image(sample.image), sample) for sample in samples), "off")
        tiled = measure(detector, mosaics(samples), "auto")
        assert tiled["recall"] >= 0.9 * alone["recall"] > 0.5
        assert tiled["precision"] >= 0.9 * alone["precision"]
        plain, auto = (measure(detector, close_ups(samples[:6]), mode) for mode in ("off", "auto"))
        assert auto["precision"] >= 0.8 * plain["precision"]
        with pytest.raises(LeafscoutError, match="NumPy array"):
            TiledDetector(detector, "on")(None)
