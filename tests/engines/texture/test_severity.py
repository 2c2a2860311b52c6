import subprocess
import sys

import numpy as np
import pytest

from calibration.images import list_images, read_image
from engines.runtime.severity import diseased_share, severity
from tests.engines.texture.leaves import BROWN, GREY, YELLOW, leaf


@pytest.mark.parametrize("colour", [BROWN, YELLOW])
@pytest.mark.parametrize(("spots", "radius"), [(0, 1), (3, 10), (8, 16), (12, 30)])
def test_the_share_is_what_was_drawn(spots, radius, colour):
    image, truth = leaf(spots, radius, colour)
    assert diseased_share(image) == pytest.approx(truth, rel=0.2, abs=0.002)


def test_a_leaf_that_is_all_dead_or_fills_the_picture():
    assert diseased_share(leaf(tissue=BROWN)[0]) > 0.95
    assert diseased_share(leaf()[0][90:160, 70:190]) == 0


def test_soil_around_a_leaf_is_no_lesion():
    image, truth = leaf(3, 14, ground=BROWN)
    assert diseased_share(image[43:213, 18:238]) == pytest.approx(truth, rel=0.2)


def test_what_is_no_leaf_has_no_share():
    image = leaf(5)[0]
    for other in (np.full((99, 99, 3), GREY, np.uint8), leaf(tissue=(60, 30, 200))[0], image[120:130]):
        assert diseased_share(other) is None
    assert severity(image, "Strawberry leaf spot", (0, 0, 256, 256)) > 0
    for label in ("Anthracnose_Fruit_Rot", "BlossomBlight", "stems2"):
        assert severity(image, label, (0, 0, 256, 256)) is None


def test_real_healthy_leaves_are_not_called_diseased(shared):
    def shares(name):
        photos = list_images(shared / "data/tomato-leaves" / f"Tomato___{name}")[::10]
        return [share for photo in photos if (share := diseased_share(read_image(photo))) is not None]

    healthy, blighted = shares("healthy"), shares("Late_blight")
    assert len(healthy) == 30 and np.median(healthy) < 0.02 and max(healthy) < 0.15
    assert np.median(blighted) > 0.05


def test_severity_needs_no_extra_and_the_statistics_name_theirs():
    script = """
import sys
sys.modules.update(dict.fromkeys(["pywt", "skimage", "sklearn", "scipy", "torch"]))
import numpy as np
from engines import LeafscoutError
from engines.runtime.severity import diseased_share
from engines.runtime.texture import features
image = np.full((64, 64, 3), (50, 130, 60), np.uint8)
print(diseased_share(image))
try:
    features(image)
except LeafscoutError as error:
    print(error)
"""
    share, error = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert share == "0.0" and "leafscout[texture]" in error
