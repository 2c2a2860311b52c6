import cv2
import numpy as np
import pytest
import timm
import torch

from engines.training.recipe import find_recipe, load_recipe

TINY = {"imgsz": 64, "start_imgsz": 0, "epochs": 3, "batch": 4, "validate_every": 2, "teacher": "none"}
COLOURS = {"green": (40, 170, 60), "jaune pâle": (60, 200, 210)}


def tiny_recipe(**changes):
    return load_recipe(find_recipe("strawberry-cpu"), TINY | {"weights": "none"} | changes)


def photo(path, seed, colour=None):
    """Write a grey, mottled photo, with an oval of `colour`. Returns the oval's centre and size as shares."""
    random = np.random.default_rng(seed)
    image = cv2.resize(random.integers(90, 170, (12, 12), np.uint8), (96, 64))[..., None].repeat(3, 2)
    x, y, half_width, half_height = map(int, random.integers((30, 24, 12, 10), (66, 40, 24, 18)))
    if colour:
        cv2.ellipse(image, (x, y), (half_width, half_height), 0, 0, 360, colour, -1)
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imencode(path.suffix, image)[1].tofile(path)
    return x / 96, y / 64, half_width / 48, half_height / 32


@pytest.fixture(autouse=True)
def _leave_the_process_as_it_was(monkeypatch):
    monkeypatch.setenv("YOLO_VERBOSE", "false")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def ovals(tmp_path):
    """A YOLO dataset of 8 and 4 photos."""
    root = tmp_path / "mes données"
    for number in range(12):
        split, class_id = "train" if number < 8 else "val", number % 2
        box = photo(root / "images" / split / f"{number}.jpg", number, list(COLOURS.values())[class_id])
        (root / "labels" / split).mkdir(parents=True, exist_ok=True)
        (root / "labels" / split / f"{number}.txt").write_text(" ".join(map(str, (class_id, *box))))
    layout = f"train: images/train\nval: images/val\nnames: {list(COLOURS)}\n"
    (root / "data.yaml").write_text(layout, encoding="utf-8")
    return root


@pytest.fixture
def healthy(tmp_path):
    for number in range(5):
        photo(tmp_path / "healthy" / f"{number}.png", 100 + number)
    return tmp_path / "healthy"


@pytest.fixture
def untrained_teachers(monkeypatch):
    """timm's real networks, without the download."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
