"""The build, top to bottom: export, calibrate, quantise, gate."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
from tqdm import tqdm

from calibration.dataset import UNSPLIT, Dataset, Sample
from calibration.errors import LeafscoutError
from calibration.files import as_text
from calibration.images import read_image
from calibration.selection import choose_images
from engines.builder.activations import Activations
from engines.builder.assemble import assemble
from engines.builder.classifiers import export_classifier
from engines.builder.describe import describe
from engines.builder.export import export
from engines.builder.gate import faults
from engines.builder.load import Model
from engines.builder.options import BuildOptions
from engines.builder.overflow import fp32_nodes
from engines.builder.quantise import Quantiser
from engines.builder.sensitivity import most_sensitive_first
from engines.runtime.bundle import Bundle
from engines.runtime.classifier import view
from engines.runtime.detector import Detector
from engines.runtime.evaluate import SCORING_CONF, Measurement, crops, judge, measure
from engines.runtime.letterbox import preprocess
from engines.runtime.manifest import Gate, Manifest
from engines.runtime.selftest import SelfTestError

log = logging.getLogger(__name__)

# The share of the layers that each attempt takes out of INT8. Past the last, little speed is left to gain.
FLOAT_SHARES = (0, 0.04, 0.12, 0.3)
SENSITIVITY_IMAGES = 6
# A curve from fewer objects is noise. A missed disease costs more than a second look, hence the cap.
MIN_OBJECTS_FOR_THRESHOLD = 10
MAX_THRESHOLD = 0.5


@dataclass
class Built:
    bundle: Bundle
    calibration: list[Sample]
    validation: list[Sample] = field(default_factory=list)
    measured: dict[str, Measurement] = field(default_factory=dict)


class GateError(LeafscoutError):
    """INT8 failed the gate. `fallback` is the same build without it."""

    fallback: Built


def build(model: Model, dataset: Dataset, options: BuildOptions, source: dict[str, Any]) -> Built:
    """`dataset` has the model's class ids. `source` says where the weights came from."""
    manifest = describe(model, options)
    validation = _validation(dataset) if options.gate else []
    photos = dataset.split(UNSPLIT if UNSPLIT in dataset.splits else "train")
    chosen = choose_images(photos, options.calibration_images)
    manifest.provenance = source | _provenance(dataset, chosen)

    log.info("Exporting %d classes at %dx%d", len(manifest.labels), *manifest.input_size)
    graph = (export if manifest.task == "detect" else export_classifier)(model, manifest.input_size)
    log.info("Calibrating on %d training images", len(chosen))
    inputs = (_input(sample, manifest) for sample in tqdm(chosen, "Calibrating", leave=False, disable=None))
    activations = Activations(graph, inputs)
    if not all(map(math.isfinite, activations.peaks.values())):
        raise LeafscoutError("the model overflows even FP32 on these images: its training diverged")
    manifest.fp32_nodes = fp32_nodes(graph, activations.peaks)
    if manifest.fp32_nodes:
        log.info("Keeping %d nodes in FP32, since FP16 could overflow there", len(manifest.fp32_nodes))

    built = Built(assemble(manifest, graph), chosen, validation)
    if options.gate:
        _measure_float(built)
    if "int8" in manifest.precisions:
        quantiser = Quantiser(graph, activations, manifest.fp32_nodes)
        if options.gate:
            _pass_gate(built, graph, quantiser, options.budget_points)
        else:
            log.warning("Skipping the gate: INT8 is unmeasured, and is used only when asked for")
            manifest.gate = Gate(status="skipped")
            built.bundle = assemble(manifest, graph, quantiser.graph())
    return built


def _validation(dataset: Dataset) -> list[Sample]:
    try:
        return dataset.split("val")
    except LeafscoutError as error:
        raise LeafscoutError(f"{error}, or pass --no-gate to measure nothing") from None


def _provenance(dataset: Dataset, chosen: Sequence[Sample]) -> dict[str, Any]:
    digest = hashlib.sha256()
    for sample in chosen:
        digest.update(sample.image.read_bytes())
    return {
        "dataset": as_text(dataset.root.name),
        "calibration_images": len(chosen),
        "calibration_sha256": digest.hexdigest(),
        "versions": {name: version(name) for name in ("leafscout", "torch", "onnx", "openvino")},
    }


def photo_for(sample: Sample, manifest: Manifest) -> np.ndarray:
    """A classifier is calibrated on what it is scored on: a box's crop, where the photo has one."""
    crop = next(crops(sample), None) if manifest.task == "classify" else None
    return read_image(sample.image) if crop is None else crop


def _input(sample: Sample, manifest: Manifest) -> np.ndarray:
    return preprocess(view(photo_for(sample, manifest), manifest), manifest.input_size)


def _measure(bundle: Bundle, precision: str, samples: Sequence[Sample]) -> Measurement:
    with Detector(bundle, precision, backend="cpu", conf=SCORING_CONF) as detector:
        return measure(detector, samples)


def _measure_float(built: Built) -> None:
    """Scores FP32, and takes each class's alert threshold from its curve."""
    manifest = built.bundle.manifest
    first = _measure(built.bundle, "fp32", built.validation)
    manifest.thresholds = {
        it.name: min(max(it.best_threshold, manifest.conf), MAX_THRESHOLD)
        for it in first.scores.classes
        if it.objects >= MIN_OBJECTS_FOR_THRESHOLD
    }
    fp32 = built.measured["fp32"] = judge(manifest, built.validation, first.predictions)
    manifest.accuracy = {"fp32": fp32.scores.as_dict()}
    log.info("FP32: %s on validation", fp32.scores.summary())


def _pass_gate(built: Built, graph: onnx.ModelProto, quantiser: Quantiser, budget_points: float) -> None:
    manifest, fp32 = built.bundle.manifest, built.measured["fp32"]
    if not fp32.scores.recall:
        raise LeafscoutError(
            "even in FP32 the model finds none of the validation split's objects, so the gate cannot judge "
            "INT8. Check that the weights are trained for this dataset, or pass --no-gate"
        )
    ranked: list[str] = []
    for share in FLOAT_SHARES:
        if share and not ranked:
            log.info("Finding the most sensitive of %d layers", len(quantiser.layers))
            images = choose_images(built.calibration, SENSITIVITY_IMAGES)
            table = manifest.anchors() if manifest.task == "detect" else None
            ranked = most_sensitive_first(quantiser, [_input(it, manifest) for it in images], table)
        float_layers = ranked[: math.ceil(share * len(ranked))]
        bundle = assemble(manifest, graph, quantiser.graph(float_layers))
        attempt = f"INT8 with {len(float_layers)} layers in FP16" if float_layers else "INT8"
        try:
            int8 = _measure(bundle, "int8", built.validation)
        except SelfTestError:
            lost = ["it fails its self-test: two runtimes disagree on its results"]
            log.info("%s: %s", attempt, lost[0])
            continue
        lost = faults(fp32, int8, budget_points)
        verdict = f"Over budget: {'; '.join(lost)}" if lost else "It passes the gate"
        log.info("%s: %s. %s", attempt, int8.scores.summary(), verdict)
        if not lost:
            manifest.gate = Gate(status="passed", budget_points=budget_points, float_layers=float_layers)
            built.bundle, built.measured["int8"] = bundle, int8
            manifest.accuracy["int8"] = int8.scores.as_dict()
            return
    manifest.precisions = [it for it in manifest.precisions if it != "int8"] or ["fp16"]
    error = GateError(
        f"INT8 fails the gate, even with its {len(float_layers)} most sensitive layers in FP16:\n  "
        + "\n  ".join(lost)
        + "\nNo bundle was written. Try --precision fp16, more --calibration-images, or a larger --budget"
    )
    error.fallback = built
    raise error
