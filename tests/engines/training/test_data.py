from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from calibration.boxes import iou
from calibration.dataset import Sample
from calibration.errors import LeafscoutError
from calibration.images import read_image
from calibration.reader import read_dataset
from engines.training import data
from engines.training.leaves import leaf_box
from tests.engines.training.conftest import COLOURS, photo, tiny_recipe


def corners(x, y, width, height):
    return np.array([[x - width / 2, y - height / 2, x + width / 2, y + height / 2]])


def held_out(folder, share):
    return data.hold_out(data.by_content(data.read_backgrounds(folder)), share)


def test_the_held_out_photos_do_not_depend_on_names(healthy):
    before = held_out(healthy, 0.4)
    for path in list(healthy.iterdir()):
        path.rename(healthy / f"x{9 - int(path.stem)}.png")
    assert len(before) == 2
    assert held_out(healthy, 0.4) == before


def test_near_copies_are_held_out_together(healthy):
    for path in list(healthy.iterdir()):
        cv2.imwrite(str(path.with_suffix(".jpg")), cv2.imread(str(path))[:, ::-1])
    photos = data.by_content(data.read_backgrounds(healthy))
    stems = [photos[key].image.stem for key in data.hold_out(photos, 0.5)]
    assert (len(stems), len(set(stems))) == (4, 2)


def test_backgrounds_are_repeated_in_train_alone(ovals, healthy):
    backgrounds = data.read_backgrounds(healthy).samples[:2]
    photos = data.training_set(read_dataset(ovals), backgrounds, tiny_recipe(background_share=0.75))
    assert {name: len(samples) for name, samples in photos.splits.items()} == {"train": 8 + 6, "val": 4}


def test_a_cut_photo_is_named(ovals):
    path = ovals / "images" / "train" / "3.jpg"
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(LeafscoutError, match=r"3\.jpg"):
        data.training_set(read_dataset(ovals), [], tiny_recipe())


def test_the_digest_follows_labels_and_not_places(ovals):
    before = data.digest(read_dataset(ovals), [])
    moved = ovals.rename(ovals.with_name("moved"))
    assert data.digest(read_dataset(moved), []) == before
    (moved / "labels" / "train" / "0.txt").write_text("0 0.5 0.5 0.2 0.2")
    assert data.digest(read_dataset(moved), []) != before


def test_class_folders_get_a_box_around_each_leaf(tmp_path):
    truth = {}
    for seed, (split, name) in enumerate((split, name) for split in ("train", "val") for name in COLOURS):
        truth[f"{seed}.png"] = corners(
            *photo(tmp_path / "leaves" / split / name / f"{seed}.png", seed, COLOURS[name])
        )
    data.stage(data.training_set(read_dataset(tmp_path / "leaves"), [], tiny_recipe()), [], tmp_path / "run")
    staged = read_dataset(tmp_path / "run" / "data").samples
    assert [iou(sample.xyxy, truth[sample.image.name]).item() > 0.85 for sample in staged] == [True] * 4
    assert read_image(tmp_path / "run" / "leaf-boxes.jpg").shape[1] > 4 * 192


def test_a_shadow_is_not_a_leaf():
    image = np.full((90, 120, 3), (150, 140, 145), np.uint8)
    assert leaf_box(image) is None
    image[20:80, 10:60] = 25
    image[18:63, 60:90] = COLOURS["green"]
    np.testing.assert_allclose(leaf_box(image), [[0.5, 0.2, 0.75, 0.7]], atol=0.02)


def test_leaf_boxes_agree_with_peoples(shared):
    samples = read_dataset(shared / "data" / "tomato-voc").samples
    overlaps = np.array([iou(leaf_box(read_image(sample.image)), sample.xyxy).max() for sample in samples])
    assert (overlaps >= 0.5).mean() > 0.95


def test_rare_classes_are_repeated_by_the_root_of_their_rarity():
    def samples(count, *class_ids):
        return [Sample(Path(f"{class_ids}"), np.zeros((len(class_ids), 4)), np.array(class_ids))] * count

    given = samples(35, 0, 0) + samples(9, 1) + samples(1, 0, 2) + samples(2)
    times = Counter(sample.image.name for sample in data.balanced(given))
    assert times == {"(0, 0)": 35, "(1,)": 18, "(0, 2)": 6, "()": 2}
