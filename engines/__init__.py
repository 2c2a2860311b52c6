"""The life of an engine. `Detector` is the Python interface."""

import os
import sys

from calibration.errors import LeafscoutError
from engines.runtime.detections import Detections
from engines.runtime.detector import Detector
from engines.runtime.opinion import Opinion, SecondOpinion
from engines.runtime.severity import diseased_share, severities

__all__ = [
    "Detections",
    "Detector",
    "LeafscoutError",
    "Opinion",
    "SecondOpinion",
    "diseased_share",
    "severities",
]

# These libraries report home, install packages or unpickle code unless told otherwise before they are
# imported. Every use of them goes through this package, which imports none of them up to here.
os.environ.update(
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    ULTRALYTICS_SAFE_LOAD="1",
    NNCF_CI="1",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
