"""Running a bundle over labelled photos, and scoring it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from tqdm import tqdm

from calibration.classes import ClassifierScores, score_classes
from calibration.dataset import UNSPLIT, Dataset, Sample
from calibration.errors import LeafscoutError
from calibration.images import read_ahead, read_image
from calibration.scoring import SMALL_SIDE, Prediction, Scores, score
from engines.runtime.detections import Detections
from engines.runtime.detector import Detector
from engines.runtime.manifest import Manifest
from engines.runtime.opinion import cut_out

# mAP needs the whole curve, far below any deployed threshold.
SCORING_CONF = 0.001


@dataclass(frozen=True, eq=False)
class Measurement:
    """A bundle's results on some photos."""

    predictions: Sequence[Prediction]
    """For a classifier, one for each image that it was shown, with a row for every class."""
    scores: Scores | ClassifierScores

    @property
    def confidence(self) -> float:
        """The mean of each photo's best score."""
        return float(np.mean([prediction.scores.max(initial=0) for prediction in self.predictions]))

    @property
    def probabilities(self) -> np.ndarray:
        """A classifier's, as (images, classes)."""
        return np.array([prediction.scores for prediction in self.predictions])


def default_split(dataset: Dataset) -> str:
    return UNSPLIT if UNSPLIT in dataset.splits else "val"


def crops(sample: Sample, image: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """What each of a photo's boxes holds. In class folders, that is the whole photo, which may be given."""
    if len(boxes := sample.xyxy[~sample.crowds]):
        image = read_image(sample.image) if image is None else image
        height, width = image.shape[:2]
        yield from (cut_out(image, xyxy) for xyxy in (boxes * (width, height, width, height)).tolist())


def crop_classes(samples: Sequence[Sample]) -> np.ndarray:
    """The true class of each of the samples' `crops`."""
    ids = np.concatenate([sample.class_ids[~sample.crowds] for sample in samples])
    if not len(ids):
        raise LeafscoutError(
            "none of these photos has one of the model's classes, so there is nothing to score a classifier "
            "on. Give class folders, or a dataset with boxes"
        )
    return ids


def _photos(samples: Sequence[Sample]) -> Iterator[np.ndarray]:
    return (photo.result() for photo in read_ahead(sample.image for sample in samples))


def _results(detector: Detector, images: Iterable[np.ndarray], count: int) -> Iterable[Detections]:
    return tqdm(detector.stream(images), f"Scoring {detector.precision}", count, leave=False, disable=None)


def predict(detector: Detector, samples: Sequence[Sample]) -> list[Prediction]:
    """A detector's boxes in each photo."""
    results = _results(detector, _photos(samples), len(samples))
    return [Prediction(it.xyxy / np.array(it.size * 2), it.scores, it.class_ids) for it in results]


def classify(detector: Detector, samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """A classifier's (crops, classes) probabilities, and each crop's true class."""
    true_ids = crop_classes(samples)
    results = _results(detector, chain.from_iterable(map(crops, samples, _photos(samples))), len(true_ids))
    return np.array([found.probabilities for found in results]), true_ids


def measure(detector: Detector, samples: Sequence[Sample], small_side: float = SMALL_SIDE) -> Measurement:
    """Run and score either kind of model. Open it with a `conf` of `SCORING_CONF`."""
    manifest = detector.bundle.manifest
    if manifest.task == "detect":
        return judge(manifest, samples, predict(detector, samples), small_side)
    ids = np.arange(len(manifest.labels))
    whole = np.tile(np.array([0, 0, 1, 1], np.float32), (len(ids), 1))
    return judge(manifest, samples, [Prediction(whole, row, ids) for row in classify(detector, samples)[0]])


def judge(
    manifest: Manifest,
    samples: Sequence[Sample],
    predictions: Sequence[Prediction],
    small_side: float = SMALL_SIDE,
) -> Measurement:
    """Score a measurement's predictions at the manifest's thresholds."""
    labels = manifest.labels
    thresholds = [manifest.threshold(label) for label in labels]
    if manifest.task == "detect":
        return Measurement(predictions, score(samples, predictions, labels, thresholds, small_side))
    probabilities = np.array([prediction.scores for prediction in predictions])
    return Measurement(predictions, score_classes(crop_classes(samples), probabilities, labels, thresholds))
