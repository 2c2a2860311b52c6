"""The texture pipeline's side on the device: a leaf's segments, and its 13 statistics."""

from engines.runtime.texture.statistics import STATISTICS, features

__all__ = ["STATISTICS", "features"]
