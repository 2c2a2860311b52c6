from copy import copy

import cv2
import numpy as np
import pytest
import timm
import torch
from ultralytics.utils import DEFAULT_CFG
from ultralytics.utils.torch_utils import init_seeds

from engines.training.lessons import COMPONENTS, GRID, lessons
from engines.training.teacher import SAMPLED_EVERY, Teacher, TracedDataset
from tests.engines.training.conftest import photo, tiny_recipe

CPU = torch.device("cpu")


@pytest.mark.parametrize("mosaic", [0.0, 1.0])
def test_each_pixel_is_traced_to_its_photo_and_cell(tmp_path, mosaic):
    """In these photos red tells the row, green the column, and blue the photo."""
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    rows, columns = np.mgrid[:96, :128]
    for number in range(4):
        image = np.dstack([np.full_like(rows, 60 * number), columns * 256 // 128, rows * 256 // 96])
        cv2.imwrite(str(tmp_path / "images" / f"{number}.png"), image.astype(np.uint8))
        (tmp_path / "labels" / f"{number}.txt").write_text("0 0.5 0.5 0.5 0.5")
    hyp = copy(DEFAULT_CFG)
    hyp.mosaic, hyp.flipud, hyp.hsv_h, hyp.hsv_s, hyp.hsv_v = mosaic, 0.5, 0, 0, 0
    dataset = TracedDataset(
        img_path=str(tmp_path / "images"), imgsz=128, hyp=hyp, cache="ram", data={"names": {0: "spot"}}
    )
    init_seeds(0)
    for index in list(range(4)) * 3:
        item = dataset[index]
        sampled = np.s_[SAMPLED_EVERY // 2 :: SAMPLED_EVERY]
        pixels, origins = item["img"][:, sampled, sampled].numpy().astype(int), item["semantic_mask"].numpy()
        number, row, column = np.unravel_index(origins[origins > 0] - 1, (4, GRID, GRID))
        wanted = np.stack([(row + 0.5) * 256 / GRID, (column + 0.5) * 256 / GRID, 60 * number])
        # Seams blend two photos, or a photo and the padding.
        assert (abs(pixels[:, origins > 0] - wanted).max(0) < 256 / GRID).mean() > 0.85
        padding = pixels[:, origins == 0]
        assert (padding != 114).any(0).sum() < 0.06 * origins.size


@pytest.mark.parametrize("name", ["test_resnet", "vit_tiny_patch16_224"])
def test_the_teacher_looks_at_each_photo_once(name, tmp_path, untrained_teachers, monkeypatch):
    monkeypatch.setenv("LEAFSCOUT_CACHE_DIR", str(tmp_path / "cache"))
    first, second, third = (tmp_path / f"{number}.png" for number in range(3))
    for number, path in enumerate((first, second, third)):
        photo(path, number)
    seen = lessons(name, [first, second, first], CPU)
    assert seen.shape == (3, GRID * GRID, COMPONENTS)
    assert torch.equal(seen[0], seen[2]) and not torch.equal(seen[0], seen[1])

    monkeypatch.setattr(timm, "is_model", lambda _: pytest.fail("the teacher was loaded"))
    assert torch.equal(lessons(name, [second, first.rename(tmp_path / "moved.png")], CPU), seen[[1, 0]])
    with pytest.raises(pytest.fail.Exception):
        lessons(name, [second, third], CPU)


def test_bfloat16_gives_nearly_the_same_lessons(tmp_path, untrained_teachers, monkeypatch):
    monkeypatch.setattr("engines.training.lessons.FITTED_ON", 2)
    photos = [tmp_path / f"{number}.png" for number in range(4)]
    for number, path in enumerate(photos):
        photo(path, number)
    seen = []
    for short in (False, True):
        monkeypatch.setenv("LEAFSCOUT_CACHE_DIR", str(tmp_path / str(short)))
        torch.manual_seed(0)
        seen.append(lessons("test_resnet", photos, CPU, short).float().flatten(1))
    assert not torch.equal(*seen)
    assert torch.cosine_similarity(*seen).min() > 0.99


def test_the_lesson_is_each_cells_own_and_leaves_out_the_padding(tmp_path, untrained_teachers):
    image = np.zeros((64, 64, 3), np.uint8)
    image[8:12, 48:52] = 255
    cv2.imwrite(str(tmp_path / "dot.png"), image)
    teacher = Teacher(tiny_recipe(teacher="test_resnet"), COMPONENTS, CPU)
    teacher.study([tmp_path / "dot.png"])
    teacher.projector = torch.nn.Identity()
    (cells,) = lessons("test_resnet", [tmp_path / "dot.png"], CPU).float()
    assert divmod(int(cells.norm(dim=1).argmax()), GRID) == pytest.approx((2, 12), abs=1)

    origins = torch.arange(1, GRID * GRID + 1).view(1, GRID, GRID)
    features = cells.T.reshape(1, COMPONENTS, GRID, GRID)
    origins[:, 8:] = 0
    assert teacher.disagreement(origins, features) == pytest.approx(0, abs=1e-4)
    assert teacher.disagreement(origins, -features) == pytest.approx(2, abs=1e-4)


def test_the_teacher_fades():
    teacher = Teacher(tiny_recipe(teacher_weight=8, epochs=4), 8, CPU)
    assert [teacher.weight_at(epoch) for epoch in range(4)] == [8, 6, 4, 2]
