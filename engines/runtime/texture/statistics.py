"""The 13 statistics of a leaf, from one Haar level and a grey-level co-occurrence matrix (GLCM)."""

import cv2
import numpy as np

from calibration.errors import LeafscoutError
from engines.runtime.texture.segmentation import segment

STATISTICS = (
    *("contrast", "correlation", "energy", "homogeneity", "entropy", "idm"),
    *("mean", "variance", "deviation", "skewness", "kurtosis"),
    *("rms", "smoothness"),
)
"""Of the lesions' GLCM, of the leaf's approximation band, and of its detail bands."""
LEVELS = 8
_ANGLES = np.radians([0, 45, 90, 135])
_MIN_CELLS = 16


def features(frame: np.ndarray) -> np.ndarray:
    """(13,) float32 for a BGR photo of one leaf, in the order of `STATISTICS`. Any thread may call it."""
    try:
        return _features(frame)
    except ModuleNotFoundError as error:
        raise LeafscoutError(
            f"a texture model needs {error.name}, which a device install leaves out: "
            "pip install 'leafscout[texture]'"
        ) from error


def _features(frame: np.ndarray) -> np.ndarray:
    from pywt import dwt2

    parts = segment(frame)
    grey = cv2.equalizeHist(cv2.cvtColor(parts.image, cv2.COLOR_BGR2GRAY)) / 255
    # Haar's approximation is twice the mean of four pixels.
    approximation, details = dwt2(grey, "haar")
    lesions, _ = dwt2(grey * parts.lesion, "haar")
    leaf = parts.leaf[::2, ::2] & parts.leaf[1::2, 1::2]
    if leaf.sum() < _MIN_CELLS:
        leaf = np.ones_like(leaf)
    values = (
        *_co_occurrence(lesions / 2, leaf),
        *_moments(approximation[leaf] / 2),
        *_roughness(np.concatenate([band[leaf] for band in details])),
    )
    return np.array(values, np.float32)


def _co_occurrence(band: np.ndarray, leaf: np.ndarray) -> list[float]:
    from skimage.feature import graycomatrix, graycoprops

    # The ground gets a level of its own, whose row and column are then left out.
    levels = np.where(leaf, np.minimum(band * LEVELS, LEVELS - 1), LEVELS).astype(np.uint8)
    counts = graycomatrix(levels, [1], _ANGLES, LEVELS + 1, symmetric=True)[:LEVELS, :LEVELS]
    counts = counts.sum(axis=3, keepdims=True)
    # What scikit-image calls homogeneity is the inverse difference moment. The paper's is MATLAB's.
    contrast, correlation, energy, idm = (
        graycoprops(counts, name).item() for name in ("contrast", "correlation", "ASM", "homogeneity")
    )
    shares = counts[..., 0, 0] / max(1, counts.sum())
    rows, columns = np.indices(shares.shape)
    homogeneity = (shares / (1 + np.abs(rows - columns))).sum()
    entropy = -(shares[shares > 0] * np.log2(shares[shares > 0])).sum()
    # With no lesion nothing varies, which scikit-image calls a correlation of 1: that of a large lesion.
    return [contrast, correlation if contrast else 0.0, energy, homogeneity, entropy, idm]


def _moments(values: np.ndarray) -> list[float]:
    mean, variance = values.mean(), values.var()
    standard = (values - mean) / max(np.sqrt(variance), 1e-6)
    squares = standard * standard
    return [mean, variance, np.sqrt(variance), (squares * standard).mean(), (squares * squares).mean()]


def _roughness(details: np.ndarray) -> list[float]:
    """The root mean square, and a smoothness that is 1 for a flat leaf and falls with the mean detail."""
    return [np.sqrt((details * details).mean()), 1 / (1 + 255 * np.abs(details).mean() / LEVELS)]
