"""One configured model: its bundle, the scouting settings that concern it, and its detector."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from calibration.errors import LeafscoutError
from edge.adviser import Adviser
from edge.config import Config, ModelSettings
from edge.scouting.scout import Scout
from edge.scouting.settings import ScoutingSettings
from edge.status import ModelStatus
from engines.runtime.bundle import Bundle
from engines.runtime.detector import Detector
from engines.runtime.opinion import warn_if_unrelated


def smoothed(mean: float | None, value: float) -> float:
    return value if mean is None else mean + 0.1 * (value - mean)


@dataclass(eq=False)
class Model:
    settings: ModelSettings
    bundle: Bundle
    scouting: ScoutingSettings
    conf: float
    """Low enough for both the scouts and the `detections` topic."""
    detector: Detector | None = None
    timing_ms: dict[str, float] = field(default_factory=dict)
    adviser: Adviser | None = None
    """Models may share one, and it outlasts a change of bundle, so `load` and `close` leave it alone."""

    def load(self) -> Detector:
        """The first call may take minutes, if an engine has to be built."""
        if self.detector is None:
            self.detector = Detector(
                self.bundle, self.settings.precision, backend=self.settings.backend, conf=self.conf
            )
        return self.detector

    def tune(self, scouting: ScoutingSettings) -> None:
        """Take what concerns this bundle's labels from the settings of all the models."""
        manifest = self.bundle.manifest
        thresholds = {
            label: score for label, score in scouting.thresholds.items() if label in manifest.labels
        }
        healthy = scouting.healthy and [label for label in scouting.healthy if label in manifest.labels]
        self.scouting = scouting.model_copy(update={"thresholds": thresholds, "healthy": healthy})
        self.conf = min(manifest.conf, Scout(self.scouting, manifest, False).conf)
        if self.detector is not None:
            self.detector.conf = self.conf

    def take_over(self, other: "Model") -> None:
        """Run another's bundle from now on, and leave it the old detector to close. Call `tune` next."""
        self.bundle, self.timing_ms = other.bundle, {}
        self.detector, other.detector = other.detector, self.detector

    @property
    def diseases(self) -> list[str]:
        """The labels that raise alerts."""
        manifest = self.bundle.manifest
        healthy = self.scouting.healthy_labels(manifest)
        return [label for label in manifest.labels if label not in healthy]

    def close(self) -> None:
        if self.detector is not None:
            self.detector.close()

    def note(self, timing_ms: dict[str, float]) -> None:
        self.timing_ms = {stage: smoothed(self.timing_ms.get(stage), ms) for stage, ms in timing_ms.items()}

    def status(self) -> ModelStatus:
        opinion = self.adviser.status() if self.adviser else None
        if self.detector is None:
            return ModelStatus(model=self.bundle.model_id, second_opinion=opinion)
        return ModelStatus(
            model=self.bundle.model_id,
            backend=self.detector.backend,
            precision=self.detector.precision,
            description=self.detector.description,
            timing_ms={stage: round(ms, 2) for stage, ms in self.timing_ms.items()},
            second_opinion=opinion,
        )


def read_models(config: Config) -> dict[str, Model]:
    """The models that some camera uses, checked but not yet compiled."""
    bundles = {name: Bundle.load(model.bundle) for name, model in config.models.items()}
    every_label = list(dict.fromkeys(label for it in bundles.values() for label in it.manifest.labels))
    scouting = config.scouting
    for key, labels in (("thresholds", scouting.thresholds), ("healthy", scouting.healthy or ())):
        if unknown := [label for label in labels if label not in every_label]:
            raise LeafscoutError(
                f"scouting.{key} names {unknown[0]!r}, which no model has: "
                f"choose from {', '.join(map(repr, every_label))}"
            )
    used = {name for camera in config.cameras for name in config.models_of(camera)} or set(bundles)
    models = {name: _model(config.models[name], it, scouting) for name, it in bundles.items() if name in used}
    adviser = cache(_adviser)
    for name, model in models.items():
        if bundle := config.models[name].second_opinion or config.second_opinion:
            model.adviser = adviser(bundle, model.settings.backend)
            warn_if_unrelated(model.bundle, model.adviser.bundle)
    return models


def advisers(models: Iterable[Model]) -> list[Adviser]:
    return list(dict.fromkeys(model.adviser for model in models if model.adviser))


def _adviser(bundle: str, backend: str) -> Adviser:
    try:
        return Adviser(Bundle.load(bundle), backend)
    except LeafscoutError as error:
        raise LeafscoutError(f"second_opinion: {error}") from None


def _model(settings: ModelSettings, bundle: Bundle, scouting: ScoutingSettings) -> Model:
    bundle.choose_precision(settings.precision)
    model = Model(settings, bundle, scouting, bundle.manifest.conf)
    model.tune(scouting)
    return model
