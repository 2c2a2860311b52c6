from calibration.images import list_images, read_image
from engines import Detector
from engines.runtime.bundle import SHIPPED


def test_it_is_under_15_megabytes():
    assert (SHIPPED / "tomato-classifier.bundle").stat().st_size < 15e6


def test_it_names_leaves_as_their_folders_do(shared):
    folders = sorted((shared / "data" / "tomato-leaves").iterdir())
    photos = [photo for folder in folders for photo in list_images(folder)[:4]]
    with Detector("tomato-classifier", backend="cpu") as detector:
        assert sorted(detector.bundle.manifest.labels) == [folder.name for folder in folders]
        right = [list(detector(read_image(photo)).labels) == [photo.parent.name] for photo in photos]
    assert sum(right) >= 38
