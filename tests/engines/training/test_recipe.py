import pytest

from calibration.errors import LeafscoutError
from engines.training.recipe import find_recipe, load_recipe, shipped_recipes
from tests.engines.training.conftest import tiny_recipe

PLAIN = "model: yolov8\nsize: n\nepochs: 10\noptimizer: SGD\nlr: 0.001\n"


def load(tmp_path, text, **overrides):
    path = tmp_path / "mine.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe(path, overrides)


def test_the_papers_settings():
    recipes = {name: load_recipe(find_recipe(name)) for name in shipped_recipes()}
    berry, tomato = recipes["strawberry-paper"], recipes["tomato-c47"]
    assert (berry.epochs, berry.batch, berry.lr, berry.momentum, berry.bfloat16) == (
        150,
        16,
        0.01,
        0.9,
        False,
    )
    assert (tomato.batch, tomato.lr, tomato.weight_decay, tomato.momentum) == (24, 0.0024, 0.00004, 0.84)
    published = {"precision": 0.99190, "recall": 0.99348, "map50": 0.99262}
    assert tomato.fitness_of(published) == pytest.approx(0.99268, abs=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n\r\n"),
        PLAIN.replace("0.001", "1e-3  # lower"),
        PLAIN.replace("10", "010"),
        f"---\n{PLAIN}teacher: null\np2: No\n",
    ],
)
def test_a_recipe_as_people_type_it(tmp_path, text):
    assert load(tmp_path, text) == load(tmp_path, PLAIN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "epoch: 5", "line 6: .*Did you mean epochs"),
        (PLAIN + "lr: 0.1", "line 6: lr is set twice"),
        (PLAIN + "imgsz: [640, 480]", "line 6: .*nothing nested"),
        (PLAIN + "imgsz: 100", "imgsz: .*multiple of 32"),
        (PLAIN + "momentum: 0,9", "momentum: .*number"),
        (PLAIN.replace("0.001", "nan"), "lr: "),
        (PLAIN.replace("SGD", "auto"), "optimizer: .*'SGD', .*'AdamW'"),
        (PLAIN.replace("yolov8", "yolo11") + "cafm: true", "belong to yolov8"),
        (PLAIN + "\tbatch: 4", "not valid YAML"),
        (PLAIN.encode("utf-16"), "not UTF-8"),
        ("", "not a recipe"),
        pytest.param("#" * 70_000, "over 64 KiB", id="huge"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, text, message):
    with pytest.raises(LeafscoutError, match=rf"mine\.yaml.*{message}"):
        load(tmp_path, text)


def test_an_unknown_name_lists_the_recipes():
    with pytest.raises(LeafscoutError, match="strawberry-paper, strawberry-short"):
        find_recipe("strawbery")


def test_weights_lie_beside_the_recipe_unless_a_flag_names_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    assert load(tmp_path, PLAIN + "weights: a.pt").weights == str(tmp_path / "a.pt")
    assert load(tmp_path, PLAIN + "weights: a.pt", weights="b.pt").weights == str(tmp_path.parent / "b.pt")


def test_images_grow_to_full_size():
    recipe = tiny_recipe(imgsz=320, start_imgsz=224, epochs=8)
    assert [recipe.imgsz_at(epoch) for epoch in range(8)] == [224, 224, 256, 256, 288, 288, 320, 320]
    assert tiny_recipe(imgsz=320, start_imgsz=224, epochs=1).imgsz_at(0) == 320
    assert tiny_recipe(imgsz=96, start_imgsz=224).imgsz_at(0) == 96
