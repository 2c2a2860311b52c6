import pytest
import torch

from calibration.errors import LeafscoutError
from engines.models.checkpoint import load_checkpoint
from engines.models.classifier import Classifier, load_classifier, save_classifier


def test_lddta_is_within_a_hundredth_of_the_papers_parameters():
    count = sum(one.numel() for one in Classifier("lddta", "abcdefghij").parameters())
    assert count == 184_554 == pytest.approx(184_890, rel=0.01)


def test_a_checkpoint_is_plain_and_gives_the_same_logits(tmp_path):
    torch.manual_seed(0)
    model, images = Classifier("mobilenetv2_100", ["sain", "gâté"], 64), torch.rand(2, 3, 64, 64)
    model.network.features.timm.bn1.running_var[0] = 1e6
    save_classifier(tmp_path / "best.pt", model)
    assert torch.load(tmp_path / "best.pt", weights_only=True)["weights"]["head.weight"].dtype == torch.half
    loaded = load_classifier(tmp_path / "best.pt")
    assert (loaded.names, loaded.imgsz, loaded.training) == (("sain", "gâté"), 64, False)
    # Untrained, it has a signal at its end only with the batch's own statistics.
    assert torch.allclose(loaded.train()(images), model(images), atol=0.05)
    with pytest.raises(LeafscoutError, match="is a classifier"):
        load_checkpoint(tmp_path / "best.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": "detect"}, "not a classifier"),
        ({"version": 2}, "another version"),
        ({"model": "hf-hub:some/one"}, "holds a 'hf-hub"),
        ({"names": ["a", "a"]}, "a name of its own"),
        ({"names": None}, "a name of its own"),
        ({"names": ["a", "b", "c"]}, "do not fit"),
        ({"imgsz": 10**6}, "no input size"),
        ({"weights": None}, "do not fit"),
    ],
)
def test_a_bad_checkpoint_is_explained(change, message, tmp_path):
    torch.save(Classifier("lddta", "ab").as_checkpoint() | change, tmp_path / "best.pt")
    with pytest.raises(LeafscoutError, match=message):
        load_classifier(tmp_path / "best.pt")
