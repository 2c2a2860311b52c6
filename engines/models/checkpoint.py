"""Reading a checkpoint without running any code from it, or saying what the file is instead."""

import pickle
import re
import zipfile
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import nn
from ultralytics.nn.modules import Detect
from ultralytics.nn.tasks import DetectionModel, guess_model_task

from calibration.dataset import tidy_name
from calibration.errors import LeafscoutError
from calibration.files import as_text

WANTED = "Give weights/best.pt of a training run, or another .pt checkpoint of a YOLOv8 or YOLO11 detector."
DAMAGED = "is cut short or damaged. Copy or download it again."

_SIGNATURES = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer, not the weights (`git lfs pull` fetches those)",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "an HTML page, as a failed download leaves",
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0": "an image",
    # Ultralytics puts the length of a JSON header, and the header, before its engines.
    rb'ftrt|ptrt|..\0\0\{"': "a TensorRT engine, which cannot be turned back into weights",
    rb'....\0\0\0\0\{"': "a safetensors file, which has weights but no architecture",
    rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a]": "an ONNX model",
    rb"\x80[\x02-\x05]": "a plain pickle, or a checkpoint from before PyTorch 1.6",
}
_LAYER_MODULES = re.compile(
    r"torch\.nn\.modules\.\w+|ultralytics\.nn\.(tasks|modules(\.\w+)?)|engines\.models\.cafm"
)
# Training leaves these in a checkpoint. Nothing here needs them, so they load as inert objects.
_LEFTOVERS = re.compile(
    r"ultralytics\.(yolo\.)?utils\.(IterableSimpleNamespace|(loss|tal)\.\w+)|torchvision\.transforms\.[\w.]+"
    r"|pathlib\.(_local\.)?(Posix|Windows)Path"
)


class _Inert:
    def __init__(self, *_: object) -> None:
        pass


def _forward_method(layer: object, name: str) -> object:
    """Stands in for `getattr`, through which a fused layer's `forward` is pickled."""
    if isinstance(layer, nn.Module) and name in ("forward", "forward_fuse"):
        return getattr(type(layer), name).__get__(layer)
    raise pickle.UnpicklingError(f"it reads the attribute {name!r}")


def _allowed(name: str) -> Any:
    """What a name in the pickle may stand for, or None."""
    module, _, attribute = name.rpartition(".")
    if _LAYER_MODULES.fullmatch(module):
        try:
            found = getattr(import_module(module), attribute, None)
        except ImportError:
            return None
        return found if isinstance(found, type) and issubclass(found, nn.Module) else None
    if _LEFTOVERS.fullmatch(name):
        return _Inert
    scalar = np.float64(0).__reduce__()[0]
    return {
        "builtins.getattr": _forward_method,
        "numpy.dtype": np.dtype,
        "numpy.core.multiarray.scalar": scalar,
        "numpy._core.multiarray.scalar": scalar,
    }.get(name)


def _check_container(path: Path) -> None:
    if path.is_dir():
        raise LeafscoutError(f"{path} is a folder. {WANTED}")
    if not path.is_file():
        raise LeafscoutError(f"{path} does not exist, and weights are never downloaded by name. {WANTED}")
    with path.open("rb") as file:
        start = file.read(256)
    if not start.startswith(b"PK"):
        kinds = (kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL))
        raise LeafscoutError(f"{path} is {next(kinds, 'not a PyTorch checkpoint')}. {WANTED}")
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(name).name for name in archive.namelist()}
            # torch does not check these sums, so a flipped bit would load as a wrong weight.
            intact = "data.pkl" not in members or archive.testzip() is None
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, ValueError):
        intact = False
    if not intact:
        raise LeafscoutError(f"{path} {DAMAGED}")
    if "constants.pkl" in members:
        raise LeafscoutError(f"{path} is a TorchScript export. {WANTED}")
    if "manifest.json" in members:
        raise LeafscoutError(f"{path} is a Leafscout bundle, which is already built. {WANTED}")
    if "data.pkl" not in members:
        raise LeafscoutError(f"{path} is a zip archive of other files: unpack it first. {WANTED}")


def read_checkpoint(path: Path) -> Any:
    """All that the file holds, provided that it is only tensors, plain values and known layers."""
    _check_container(path)
    try:
        allowed = {
            name: _allowed(name) for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
        }
        if foreign := sorted(name for name, found in allowed.items() if found is None):
            raise _refusal(path, foreign)
        numbers = [type(np.dtype(kind)) for kind in (np.float64, np.float32, np.int64)]
        safe = [*numbers, *((found, name) for name, found in allowed.items())]
        # An open file, since torch picks another reader for some suffixes.
        with torch.serialization.safe_globals(safe), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except (LeafscoutError, OSError):
        raise
    except Exception as error:  # A malformed pickle can raise anything.
        raise LeafscoutError(f"{path} holds more than weights and layers, or is damaged. {WANTED}") from error


def _refusal(path: Path, foreign: list[str]) -> LeafscoutError:
    if any(name.startswith(("models.yolo.", "models.common.")) for name in foreign):
        return LeafscoutError(
            f"{path} comes from the YOLOv5 repository or a fork of it, whose layers differ. {WANTED}"
        )
    return LeafscoutError(
        f"{path} names code that is not a known layer ({ascii(', '.join(foreign[:5]))[:300]}). Loading it "
        f"could run that code, so it was not loaded. {WANTED}"
    )


def is_classifier(content: Any) -> bool:
    return isinstance(content, dict) and content.get("task") == "classify"


def _check_detector(path: Path, model: Any) -> None:
    if not isinstance(model, nn.Module):
        values = model.values() if isinstance(model, dict) else ()
        if any(isinstance(value, torch.Tensor) for value in values):
            raise LeafscoutError(f"{path} is a bare state dict: weights with no architecture. {WANTED}")
        raise LeafscoutError(f"{path} holds no model. {WANTED}")
    layers = getattr(model, "model", None)
    if not isinstance(layers, nn.Sequential) or not len(layers):
        raise LeafscoutError(f"{path} holds a {type(model).__name__}, not a YOLO model. {WANTED}")
    head = layers[-1]
    if (task := guess_model_task(model)) != "detect":
        raise LeafscoutError(f"{path} is a model for the {task} task, not for detection. {WANTED}")
    if getattr(head, "one2one_cv2", None) is not None:
        raise LeafscoutError(f"{path} has an end-to-end head, as YOLO26 and YOLOv10 do. {WANTED}")
    if type(head) is not Detect or not isinstance(model, DetectionModel):
        raise LeafscoutError(f"{path} has a {type(head).__name__} head, not the stock Detect. {WANTED}")
    if head.reg_max != 16:
        raise LeafscoutError(f"{path} has reg_max {head.reg_max}, and only 16 can be decoded. {WANTED}")
    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        raise LeafscoutError(
            f"{path} has NaN or infinite weights: its training diverged. Use an earlier epoch."
        )


def _names(path: Path, model: Any) -> dict[int, str]:
    """Thresholds, alerts and datasets all know a class by its name, so each needs one of its own."""
    ids = range(model.model[-1].nc)
    saved = getattr(model, "names", ids)
    pairs = saved.items() if isinstance(saved, dict) else enumerate(saved)
    given = {str(index): tidy_name(as_text(str(name))) for index, name in pairs}
    names = [given.get(str(index), "") for index in ids]
    fix = "Set the model's `names` in Ultralytics, and save it again."
    if "" in names:
        raise LeafscoutError(f"{path} has no name for class {names.index('')} of its {len(ids)}. {fix}")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise LeafscoutError(f"{path} has two classes called {repeated[0]!r}. {fix}")
    return dict(enumerate(names))


def load_checkpoint(path: Path) -> DetectionModel:
    """The detector in `path`, in eval mode and float32, with `names` (id to name) and `args` (a dict)."""
    content = read_checkpoint(path)
    if is_classifier(content):
        raise LeafscoutError(f"{path} is a classifier, and a detector is needed here")
    saved = content if isinstance(content, dict) else {}
    model = next(
        (saved[key] for key in ("ema", "model", "state_dict") if saved.get(key) is not None), content
    )
    _check_detector(path, model)
    model.names = _names(path, model)
    model.args = saved.get("train_args") or {}
    model.criterion = None
    return model.float().eval().requires_grad_(False)
