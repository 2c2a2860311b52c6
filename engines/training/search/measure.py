"""A comparison's figures: each run's scores, and each entry's bundle as this machine would deploy it."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial
from sklearn.metrics import roc_auc_score, roc_curve

from calibration.dataset import Dataset, Sample
from calibration.errors import LeafscoutError
from calibration.files import as_text
from calibration.images import read_image
from calibration.selection import choose_images
from engines.builder.options import BuildOptions
from engines.runtime.bundle import Bundle
from engines.runtime.detector import Detector
from engines.runtime.evaluate import SCORING_CONF, Measurement, crop_classes, measure
from engines.training.data import digest
from engines.training.leaves import with_leaf_boxes

log = logging.getLogger(__name__)

PHOTOS, WARM_UP, TIMED = 10, 10, 100
FALSE_POSITIVE_RATES = np.linspace(0, 1, 101) ** 2  # Finest at the left, where a good model's curve bends.


def roc(truth: np.ndarray, scores: np.ndarray) -> dict[str, Any] | None:
    """One class against the rest: the area, and the recall at each of `FALSE_POSITIVE_RATES`."""
    if truth.all() or not truth.any():
        return None
    false_rates, recalls, _ = roc_curve(truth, scores)
    curve = np.interp(FALSE_POSITIVE_RATES, false_rates, recalls)
    return {"auc": float(roc_auc_score(truth, scores)), "recalls": curve.round(4).tolist()}


def _rocs(task: str, samples: Sequence[Sample], measured: Measurement) -> list[dict[str, Any] | None]:
    """Boxes have no true negatives, so a detector is judged photo by photo, on its best box of the class."""
    ids = range(len(measured.scores.classes))
    if task == "classify":
        true_ids, probabilities = crop_classes(samples), measured.probabilities
        return [roc(true_ids == index, probabilities[:, index]) for index in ids]
    return [
        roc(
            np.array([index in sample.class_ids for sample in samples]),
            np.array([it.scores[it.class_ids == index].max(initial=0) for it in measured.predictions]),
        )
        for index in ids
    ]


class Bench:
    """Scores go into the study, so a run meets the test split once, and all machines can report it."""

    def __init__(
        self, study: optuna.Study, dataset: Dataset, task: str, out: Path, precision: str | None, backend: str
    ) -> None:
        self.study, self.task, self.out, self.precision, self.backend = study, task, out, precision, backend
        self.model_labelled = task == "detect" and dataset.format == "folders"
        self.dataset = with_leaf_boxes(dataset) if self.model_labelled else dataset
        self.split = "test" if dataset.splits.get("test") else "val"
        self.samples = self.dataset.split(self.split)
        self._photos = digest(replace(dataset, splits=dict.fromkeys(("train", "val"), self.samples)), ())[:12]

    def _once(self, name: str, work: Callable[[], dict[str, Any] | None]) -> dict[str, Any] | None:
        key = f"scores of {name} on {self._photos}"
        if (found := self.study.user_attrs.get(key)) is None and (found := work()) is not None:
            self.study.set_user_attr(key, found)
        return found

    def _weights(self, trial: FrozenTrial) -> Path:
        return self.out / trial.user_attrs["cell"] / "weights" / "best.pt"

    def _bundle_path(self, trial: FrozenTrial) -> Path:
        return self.out / trial.user_attrs["cell"] / f"{self.precision or 'deployed'}.bundle"

    def _build(self, trial: FrozenTrial, **options: Any) -> tuple[Bundle, int]:
        from engines.builder.build import build
        from engines.builder.load import load_model, source_of

        weights = self._weights(trial)
        model = load_model(weights)
        built = build(
            model, self.dataset, BuildOptions(as_text(weights.parents[2].name), **options), source_of(weights)
        )
        return built.bundle, sum(weight.numel() for weight in model.parameters())

    def _score(self, bundle: Bundle, precision: str | None, backend: str) -> dict[str, Any]:
        with Detector(bundle, precision, backend=backend, conf=SCORING_CONF) as detector:
            measured = measure(detector, self.samples)
        return {**measured.scores.as_dict(), "roc": _rocs(self.task, self.samples, measured)}

    def scores(self, trial: FrozenTrial) -> dict[str, Any] | None:
        """In FP32, so that seeds differ by their training alone. None if the weights are elsewhere."""

        def work() -> dict[str, Any] | None:
            if not self._weights(trial).is_file():
                return None
            log.info("Scoring %s on the %s split", trial.user_attrs["cell"], self.split)
            # Only a detector's scores depend on the thresholds that validation gives.
            gate = self.task == "detect"
            bundle, parameters = self._build(trial, precisions=("fp32",), calibration_images=1, gate=gate)
            return {**self._score(bundle, "fp32", "cpu"), "parameters": parameters}

        return self._once(f"trial {trial.number}", work)

    def deployable(self, trials: Sequence[FrozenTrial]) -> FrozenTrial | None:
        """The first of these whose bundle is here, or can be built here."""
        for trial in trials:
            if self._bundle_path(trial).is_file():
                return trial
            if self._weights(trial).is_file():
                log.info("Building %s", self._bundle_path(trial))
                self._deploy(trial).save(self._bundle_path(trial))
                return trial
        return None

    def _deploy(self, trial: FrozenTrial) -> Bundle:
        from engines.builder.build import GateError

        if self.precision in (None, "int8"):
            try:
                return self._build(trial)[0]
            except LeafscoutError as error:  # The gate also refuses to judge a model that finds nothing.
                cause = str(error).splitlines()[0].partition(". ")[0].rstrip(":")
                log.warning("%s stays in FP16: %s", trial.user_attrs["cell"], cause)
                if isinstance(error, GateError):
                    return error.fallback.bundle
        return self._build(trial, precisions=(self.precision if self.precision == "fp32" else "fp16",))[0]

    def deployed(self, trial: FrozenTrial) -> Mapping[str, Any]:
        """Latency is this machine's, now: one frame at a time, from the photo's pixels to the result."""
        path = self._bundle_path(trial)
        bundle = Bundle.load(path)
        frames = [read_image(sample.image) for sample in choose_images(self.samples, PHOTOS)]
        times = []
        with Detector(bundle, "fp32" if self.precision == "fp32" else None, backend=self.backend) as detector:
            for frame in islice(cycle(frames), WARM_UP + TIMED):
                started = time.perf_counter()
                detector(frame)
                times.append(1e3 * (time.perf_counter() - started))
        precision, backend = detector.precision, detector.backend
        name = f"trial {trial.number} as {bundle.model_id[-6:]} in {precision} by {backend}"
        return {
            "seed": trial.user_attrs["settings"]["seed"],
            "bundle": as_text(str(path)),
            "bytes": path.stat().st_size,
            "precision": precision,
            "machine": detector.hardware,
            "latency_ms": dict(
                zip(("p50", "p95"), np.percentile(times[WARM_UP:], (50, 95)).tolist(), strict=True)
            ),
            "scores": self._once(name, lambda: self._score(bundle, precision, backend)),
        }
