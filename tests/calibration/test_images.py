import struct
import zlib

import cv2
import numpy as np
import pytest

from calibration.drawing import contact_sheet, draw_boxes
from calibration.errors import LeafscoutError
from calibration.images import list_images, read_ahead, read_header, read_image
from calibration.selection import choose_images
from tests.calibration.samples import BOX, picture, sample, save, write


def test_photos_are_listed_naturally_without_litter(tmp_path):
    names = [
        "frame10.JPG",
        "frame2.png",
        "._frame2.png",
        ".cache/a.jpg",
        "__MACOSX/a.jpg",
        "x.jpg/b.jpg",
        "n.txt",
    ]
    write(tmp_path, dict.fromkeys(names, b""))
    (tmp_path / "x.jpg" / "loop").symlink_to(tmp_path)
    assert [path.name for path in list_images(tmp_path)] == ["frame2.png", "frame10.JPG", "b.jpg"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_header_and_pixels_agree_on_what_is_upright(tmp_path, suffix):
    path = save(tmp_path / f"é 1.{suffix}", orientation=6)
    assert read_header(path) == (100, 200, 6)
    assert np.abs(read_image(path) - np.rot90(picture(), -1).astype(int)).mean() < 15


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_agrees_with_opencvs_own_reader(tmp_path, orientation):
    path = save(tmp_path / "a.jpg", orientation=orientation)
    path.write_bytes(path.read_bytes() + b"a phone's video \xff\xda follows the picture")
    assert np.array_equal(read_image(path), cv2.imread(str(path)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp"])
@pytest.mark.parametrize("share", [0, 0.002, 0.5, 0.95])
@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
def test_a_cut_file_is_refused(tmp_path, suffix, share):
    content = (path := save(tmp_path / f"a.{suffix}")).read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    for min_side in (None, 20):
        with pytest.raises(LeafscoutError, match=rf"a\.{suffix} is (empty|damaged)"):
            read_image(path, min_side=min_side)


def test_a_huge_photo_is_refused_from_its_header(tmp_path):
    content = bytearray((path := save(tmp_path / "a.png")).read_bytes())
    content[16:24] = struct.pack(">II", 30_000, 30_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(LeafscoutError, match="30000x30000, over the limit of 120 megapixels"):
        read_image(path)


def test_calibration_photos_cover_the_rare_class_size_and_lighting(tmp_path):
    day, night = save(tmp_path / "day.jpg"), save(tmp_path / "night.jpg", picture() // 8)
    rare = [sample([BOX], [1], day), sample([[0, 0, 0.02, 0.02]], [0], day), sample(image=day)]
    samples = [sample([BOX], [0], night if index % 4 == 0 else day) for index in range(500)] + rare
    chosen = choose_images(samples, 10)
    assert len(set(chosen)) == 10
    assert set(rare) <= set(chosen)
    assert {one.image for one in chosen} == {day, night}
    assert choose_images(samples, 10) == chosen
    assert choose_images(rare, 10) == rare


@pytest.mark.parametrize("box", [[0, 0, 60, 60], [190, 90, 230, 140], [-20, -20, 5, 5]])
def test_captions_stay_in_view_and_accents_are_drawn(box):
    blank = np.zeros((100, 200, 3), np.uint8)
    drawn = {text: draw_boxes(blank, np.array([box]), [text], [0]) for text in ("", "é", "e", "?", "??", "θ")}
    assert not blank.any()
    assert len({image.tobytes() for image in drawn.values()}) == len(drawn)


def test_a_small_objects_caption_stays_small_on_a_large_frame():
    drawn = draw_boxes(np.zeros((2160, 3840, 3), np.uint8), np.array([[900, 900, 960, 960]]), ["rot"], [0])
    assert drawn[:900].any(axis=(1, 2)).sum() < 30


def test_a_contact_sheet_holds_every_picture():
    shades = [10, 20, 30]
    images = [np.full((30, 900, 3), shade, np.uint8) for shade in shades]
    sheet = contact_sheet(images, ["a\nb", "long " * 50, "\udcff"], columns=2, side=90)
    assert all((sheet == shade).all(2).sum() >= 90 * 3 for shade in shades)


@pytest.mark.parametrize(("budget", "most_ahead"), [(1 << 20, 5), (1, 1)])
def test_reading_ahead_keeps_the_order_and_each_photos_own_fault(tmp_path, monkeypatch, budget, most_ahead):
    monkeypatch.setattr("calibration.images._READ_AHEAD_BYTES", budget)
    paths = [tmp_path / f"{index}.png" for index in range(12)]
    for index, path in enumerate(paths):
        path.write_bytes(
            cv2.imencode(".png", np.full((8, 8, 3), index, np.uint8))[1][: 9 if index == 5 else None]
        )
    asked = []
    for index, decoded in enumerate(read_ahead(asked.append(path) or path for path in paths)):
        assert len(asked) - index <= most_ahead
        if index == 5:
            assert "5.png" in str(decoded.exception())
        else:
            assert decoded.result()[0, 0, 0] == index
    assert index == 11
