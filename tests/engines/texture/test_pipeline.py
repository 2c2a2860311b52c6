import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.main import main
from engines import Detector, LeafscoutError
from engines.models.texture import TextureNet, load_texture, save_texture
from engines.runtime.texture import STATISTICS, features
from engines.training.texture.fitting import Reduction, deployable, epochs, fisher_scores
from engines.training.texture.recipe import TextureRecipe
from tests.engines.texture.leaves import leaf

KINDS = {"healthy": (0, 1), "specks": (25, 4), "blight": (3, 35)}


@settings(max_examples=20)
@given(st.integers(1, 450), st.integers(1, 450), st.integers(0, 255), st.sampled_from([0, 3, 255]))
def test_any_picture_has_finite_statistics(height, width, level, spread):
    image = (level + np.random.default_rng(level).integers(0, spread + 1, (height, width, 3))).astype(
        np.uint8
    )
    values = features(image)
    assert values.shape == (13,) and np.isfinite(values).all()
    assert np.array_equal(values, features(image))


def test_the_co_occurrences_are_those_of_the_lesions():
    healthy, specks, blight = (
        dict(zip(STATISTICS, features(leaf(*kind)[0]), strict=True)) for kind in KINDS.values()
    )
    assert (healthy["contrast"], healthy["entropy"], healthy["energy"]) == (0, 0, 1)
    assert blight["correlation"] > specks["correlation"] > 0


@pytest.mark.parametrize("classes", [2, 3])
def test_the_worst_statistic_is_left_out_and_the_saved_network_is_the_fitted_one(classes):
    random, ids = np.random.default_rng(0), np.arange(90) % classes
    rows = random.normal(size=(90, 13)) + ids[:, None] * (np.arange(13) != 4)
    recipe = TextureRecipe(model="texture", epochs=5, lr=0.05)
    reduction = Reduction.fit(rows, ids, recipe)
    *_, network = epochs(reduction(rows), ids, classes, recipe)
    model = deployable(network, reduction, "abc"[:classes])
    assert reduction.ranking[-1] == 4 and not model.network[0].weight[:, 4].any()
    scaled = torch.tensor((rows - model.low) / np.subtract(model.high, model.low)).float()
    expected = network.predict_proba(reduction(rows))
    assert np.allclose(model.network(scaled).softmax(1).detach(), expected, atol=1e-4)


def test_fisher_score():
    assert fisher_scores(np.array([[0.0], [2], [4], [6]]), np.array([0, 0, 1, 1])).tolist() == [4]


def test_from_photos_to_a_bundle_twice_alike(tmp_path, caplog):
    seeds = iter(range(999))
    for split, count in (("train", 8), ("val", 3), ("test", 2)):
        for name, kind in KINDS.items():
            (folder := tmp_path / "data" / split / name).mkdir(parents=True)
            for number in range(count):
                cv2.imwrite(str(folder / f"{number}.jpg"), leaf(*kind, seed=next(seeds))[0])
    data = ["--data", str(tmp_path / "data")]

    def train(out, *flags):
        quick = ["--epochs", "30", "--lr", "0.05", "--out", str(tmp_path / out)]
        assert main(["train", "tomato-texture", *data, *quick, *flags]) == 0
        return tmp_path / out / "weights/best.pt", json.loads((tmp_path / out / "texture.json").read_text())

    weights, report = train("a", "--folds", "2", "--score-test")
    assert sum(row["kept"] for row in report["statistics"]) == 12
    assert list(report["test"]) == list(report["folds"]) == ["network", "svm", "forest", "knn"]
    assert report["test"]["network"]["accuracy"] > 0.8 and len(report["folds"]["svm"]) == 2
    again, plain = train("b", "--folds", "20")
    assert again.read_bytes() == weights.read_bytes() and "test" not in plain and not plain["folds"]
    written = again.stat().st_mtime_ns
    assert train("b", "--folds", "20")[0].stat().st_mtime_ns == written

    assert main(["build", str(weights), *data, "--out", str(tmp_path / "leaves.bundle")]) == 0
    with Detector(tmp_path / "leaves.bundle", backend="cpu") as detector:
        assert [detector(leaf(*kind, seed=1000)[0]).labels[0] for kind in KINDS.values()] == list(KINDS)


@pytest.mark.parametrize(
    "damage", [{"low": [0.0]}, {"weights": {}}, {"high": [0.0] * 13}, {"model": "lddta"}]
)
def test_a_damaged_checkpoint_is_refused(tmp_path, damage):
    save_texture(path := tmp_path / "best.pt", TextureNet("ab", [0] * 13, [1] * 13))
    assert load_texture(path).names == ("a", "b")
    torch.save(torch.load(path, weights_only=True) | damage, path)
    with pytest.raises(LeafscoutError, match=r"best\.pt"):
        load_texture(path)
