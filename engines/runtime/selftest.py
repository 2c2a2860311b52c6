"""Proof that a compiled model still computes what the bundle's graph does."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from calibration.errors import LeafscoutError
from engines.runtime.backend import Backend
from engines.runtime.bundle import SELF_TEST, Bundle, graph_file
from engines.runtime.head import Candidates

# The error that is allowed, as a share of how much the expected values vary.
TOLERANCE = {"fp32": 0.05, "fp16": 0.1, "int8": 0.1}
# One flipped rounding flips others downstream, so two sound INT8 engines can be as far apart as two
# independent draws of the graph's own noise: 1.41 times its distance from FP32. That is allowed on top.
INT8_NOISE = 1.5
# An untrained head hardly varies at all, and rounding must not look large beside that.
MIN_SPREAD = 0.25
# A classifier gives so few numbers that its own noise is known only roughly. However noisy it is, an engine
# that has lost the signal must fail: that is off by the whole spread.
CLASSIFIER_INT8_NOISE, CLASSIFIER_CEILING = 3, 0.7
_LEAST_SCORE = 1e-12


class SelfTestError(LeafscoutError):
    """A compiled model does not compute what its graph does."""


def _logits(scores: np.ndarray) -> np.ndarray:
    scores = np.clip(scores.astype(np.float64), _LEAST_SCORE, 1 - 1e-6)
    return np.log(scores / (1 - scores))


def _measures(found: Candidates, table: np.ndarray) -> np.ndarray:
    """(anchors, 5): the best class's logit, and the four edges' distances in strides."""
    reach = np.abs(found.xyxy - np.tile(table[:, :2], 2)) / table[:, 2:]
    return np.column_stack([_logits(found.scores), reach]).astype(np.float32)


def mirrored(frame: np.ndarray) -> list[np.ndarray]:
    """The four frames on which a classifier is tested."""
    return [np.ascontiguousarray(frame[::down, ::across]) for down in (1, -1) for across in (1, -1)]


def _centred(logits: np.ndarray) -> np.ndarray:
    """A classifier's (frames, classes) logits about their mean, since a softmax ignores a shift."""
    logits = np.maximum(logits, np.log(_LEAST_SCORE))
    return (logits - logits.mean(axis=1, keepdims=True)).astype(np.float32)


def record(frame: np.ndarray, expected: Mapping[str, Candidates], table: np.ndarray) -> bytes:
    """The bundle's self-test file, from every anchor's result for each precision."""
    return _file(frame, {precision: _measures(found, table) for precision, found in expected.items()})


def record_classes(frame: np.ndarray, logits: Mapping[str, np.ndarray]) -> bytes:
    """A classifier's self-test file, from its logits on the `mirrored` frames for each precision."""
    return _file(frame, {precision: _centred(values) for precision, values in logits.items()})


def _file(frame: np.ndarray, measures: Mapping[str, np.ndarray]) -> bytes:
    arrays = {Path(graph_file(precision)).stem: values for precision, values in measures.items()}
    buffer = io.BytesIO()
    np.savez(buffer, frame=frame, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def _distance(a: np.ndarray, b: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """(levels, 2): root-mean-square differences of scores and of edges. The coarse levels count as much."""
    by_level = np.array([np.mean((a - b)[strides == it] ** 2, axis=0) for it in np.unique(strides)])
    return np.sqrt(np.column_stack([by_level[:, 0], by_level[:, 1:].mean(axis=1)]))


def deviation(backend: Backend, bundle: Bundle, precision: str) -> float:
    """How far the back end is from the expected results at worst, as a multiple of what is allowed."""
    with np.load(io.BytesIO(bundle.files[SELF_TEST])) as stored:
        frame, exact, expected = stored["frame"], stored["float"], stored[Path(graph_file(precision)).stem]
    table, classifies = bundle.manifest.anchors(), bundle.manifest.task == "classify"
    results = [backend.submit(it, 0.0) for it in (mirrored(frame) if classifies else [frame])]
    found = [result.result() for result in results]
    if any(len(it.scores) != len(table) for it in found):
        return float("inf")
    if classifies:
        spread, noise = max(expected.std(), MIN_SPREAD), (expected - exact).std()
        allowed = min(
            TOLERANCE[precision] * spread + CLASSIFIER_INT8_NOISE * noise, CLASSIFIER_CEILING * spread
        )
        worst = (_centred(_logits(np.array([it.scores for it in found]))) - expected).std() / allowed
    else:
        spread = np.maximum([expected[:, 0].std(), expected[:, 1:].std()], MIN_SPREAD)
        allowed = TOLERANCE[precision] * spread + INT8_NOISE * _distance(expected, exact, table[:, 2])
        worst = np.max(_distance(_measures(found[0], table), expected, table[:, 2]) / allowed)
    return float(np.nan_to_num(worst, nan=np.inf, posinf=np.inf))


def check(backend: Backend, bundle: Bundle, precision: str) -> None:
    if (off := deviation(backend, bundle, precision)) > 1:
        backend.discard_cache()
        raise SelfTestError(
            f"{bundle.model_id} in {precision} failed its self-test on {backend.description}: it is off by "
            f"{off:.1f} times the tolerance. The compiled model has been discarded. If it fails again, use "
            "another precision or runtime version."
        )
