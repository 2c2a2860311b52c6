"""What a pretrained image model sees in each training photo, worked out once and cached."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from tqdm import tqdm

from calibration.errors import LeafscoutError
from calibration.images import read_image
from engines.models.pretrained import from_the_hub
from engines.runtime.cache import CacheEntry

log = logging.getLogger(__name__)

GRID = 16  # Cells along each side of a photo.
COMPONENTS = 64  # The principal components kept of each cell's features,
FITTED_ON = 256  # and the photos that they are found from.


def _load(name: str) -> nn.Module:
    try:
        import timm
    except ImportError as error:
        raise LeafscoutError("A teacher needs timm: pip install 'leafscout[train]'") from error
    if not timm.is_model(name):
        raise LeafscoutError(f"teacher: timm has no model {name!r}. Try resnet18.a1_in1k, or none")
    any_size = {"dynamic_img_size": True} if name.startswith(("vit_", "deit", "eva")) else {}
    try:
        network = from_the_hub(name, **any_size)
    except Exception as error:  # The hub's client has errors of many families.
        raise LeafscoutError(
            f"Cannot get the teacher {name} from Hugging Face ({error}). "
            "Connect once, which caches it, or train with --teacher none"
        ) from error
    if not hasattr(network, "forward_intermediates"):
        raise LeafscoutError(f"teacher: {name} gives no feature maps. Try resnet18.a1_in1k, or none")
    return network.eval()


def _look(network: nn.Module, photo: Path, device: torch.device) -> torch.Tensor:
    """The last feature map of the photo, stretched to a square: a row for each cell."""
    side = GRID * network.feature_info[-1]["reduction"]
    mean, std = (np.float32(network.pretrained_cfg[key]) for key in ("mean", "std"))
    rgb = cv2.resize(read_image(photo), (side, side), interpolation=cv2.INTER_AREA)[..., ::-1]
    shown = torch.from_numpy((rgb / np.float32(255) - mean) / std).permute(2, 0, 1)[None].to(device)
    (features,) = network.forward_intermediates(shown, indices=1, norm=True, intermediates_only=True)
    return functional.adaptive_avg_pool2d(features, GRID)[0].flatten(1).T


@torch.no_grad()
def _study(name: str, photos: Sequence[Path], device: torch.device, bfloat16: bool) -> torch.Tensor:
    network = _load(name).to(device)
    log.info("The teacher is looking at %d photos, once", len(photos))
    seen = (_look(network, photo, device) for photo in tqdm(photos, "Teacher", leave=False, disable=None))
    first = torch.stack([next(seen) for _ in photos[:FITTED_ON]])
    cells = first.flatten(0, 1)
    centre = cells.mean(0)
    axes = torch.linalg.eigh(torch.cov(cells.T)).eigenvectors[:, -COMPONENTS:]
    # An eigenvector's sign is arbitrary, and a run that moves to another machine needs the same one.
    axes *= axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    # Only now, so that the axes never depend on the processor's formats.
    with torch.autocast(device.type, torch.bfloat16, bfloat16):
        kept = [((rows - centre) @ axes).half().cpu() for part in (first, seen) for rows in part]
    return torch.stack(kept)


def lessons(name: str, photos: Sequence[Path], device: torch.device, bfloat16: bool = False) -> torch.Tensor:
    """The teacher's features, by photo, cell and component."""
    keys = [hashlib.sha256(photo.read_bytes()).hexdigest() for photo in photos]
    distinct = dict(sorted(zip(keys, photos, strict=True)))
    entry = CacheEntry("lessons", name, str((GRID, COMPONENTS, FITTED_ON)), *distinct)
    stored = entry.get(lambda: _study(name, list(distinct.values()), device, bfloat16).numpy().tobytes())
    features = np.frombuffer(stored, np.float16).reshape(len(distinct), GRID * GRID, COMPONENTS)
    place = {key: row for row, key in enumerate(distinct)}
    return torch.from_numpy(features[[place[key] for key in keys]])
