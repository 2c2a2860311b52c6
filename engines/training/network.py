"""The network that a recipe names: its layers, its size, and the weights that it starts from."""

import logging
import re
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode
from ultralytics.nn.tasks import DetectionModel, yaml_model_load

from calibration.errors import LeafscoutError
from engines.models.cafm import cafm_yolov8
from engines.models.checkpoint import load_checkpoint
from engines.runtime.cache import cache_dir
from engines.training.recipe import Recipe

log = logging.getLogger(__name__)

COCO_RELEASE = "https://github.com/ultralytics/assets/releases/download/v8.3.0"
# Millions of parameters, and GFLOPs at 640 px.
PAPERS = {"YOLOv8s": (11.1, 28.4), "YOLOv8s + P2 + CAFM": (12.8, 32.7)}
# The drop in the logit from each distance to the next, for a first box that is about five cells wide.
BOX_FALLOFF = 0.33


def layout_name(recipe: Recipe) -> str:
    """Ultralytics' name for the stock layout. YOLOv3 comes in one size."""
    return "yolov3" if recipe.model == "yolov3" else f"{recipe.model}{recipe.size}"


def build_network(recipe: Recipe, classes: int) -> DetectionModel:
    if recipe.model == "yolov8":
        model = cafm_yolov8(recipe.size, classes, p2=recipe.p2, cafm=recipe.cafm)
    else:
        model = DetectionModel(
            {**yaml_model_load(f"{layout_name(recipe)}.yaml"), "nc": classes}, verbose=False
        )
    _start_with_small_boxes(model)
    return model


def _start_with_small_boxes(model: DetectionModel) -> None:
    """An object trains the anchors whose boxes fit it best, and Ultralytics starts every box 15 cells wide.

    In a small image, no object is ever that large at the coarse strides, so their heads would never train.
    """
    head = model.model[-1]
    for branch in head.cv2:
        branch[-1].bias.data[:] = (-BOX_FALLOFF * torch.arange(head.reg_max)).repeat(4)


def measure(model: DetectionModel) -> tuple[float, float]:
    """Millions of parameters, and the GFLOPs of its convolutions and matrix products at 640 px."""
    was_training = model.training
    # Every such operation grows with the pixels, so a hundredth of them is enough.
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(next(model.parameters()).new_zeros(1, 3, 64, 64))
    model.train(was_training)
    return sum(weight.numel() for weight in model.parameters()) / 1e6, counter.get_total_flops() * 100 / 1e9


def describe(recipe: Recipe, model: DetectionModel) -> str:
    name = f"YOLO{layout_name(recipe)[4:]}{' + P2' * recipe.p2}{' + CAFM' * recipe.cafm}"
    figures = "{:.1f} M parameters, {:.1f} GFLOPs"
    paper = f" (the paper: {figures.format(*PAPERS[name])})" if name in PAPERS else ""
    return f"{name}: {figures.format(*measure(model))} at 640 px{paper}"


def find_start_weights(recipe: Recipe) -> Path | None:
    """Only `coco` ever downloads."""
    if recipe.weights == "none":
        return None
    if recipe.weights not in ("auto", "coco"):
        return Path(recipe.weights)
    # A "u" marks the YOLOv3 and YOLOv5 weights that were trained with YOLOv8's head, as these layouts are.
    name = f"{layout_name(recipe)}{'u' * (recipe.model in ('yolov3', 'yolov5'))}.pt"
    cached = cache_dir() / name
    for path in (Path(name), cached):
        if path.is_file():
            return path
    if recipe.weights == "auto":
        log.info("There is no %s here, so the weights start at random. --weights coco downloads it.", name)
        return None
    url = f"{COCO_RELEASE}/{name}"
    log.info("Downloading %s", url)
    cached.parent.mkdir(parents=True, exist_ok=True)
    try:
        torch.hub.download_url_to_file(url, str(cached), progress=False)
        load_checkpoint(cached)
    except (OSError, LeafscoutError) as error:
        cached.unlink(missing_ok=True)
        raise LeafscoutError(
            f"Cannot download {url} ({error}). Fetch it elsewhere, and give it with --weights FILE"
        ) from error
    return cached


def start_from(model: DetectionModel, path: Path) -> None:
    """Copy in every tensor of the checkpoint that has a place in `model`."""
    source = load_checkpoint(path)
    offered, own = source.state_dict(), model.state_dict()
    if len(source.stride) == 3 and len(model.stride) == 4:
        offered = {_place_beside_p2(key): tensor for key, tensor in offered.items()}
    if source.names != model.names:
        offered = {key: tensor for key, tensor in offered.items() if not re.search(r"\.cv3\.\d\.2\.", key)}
    fitting = {
        key: tensor for key, tensor in offered.items() if key in own and own[key].shape == tensor.shape
    }
    if source.is_fused():
        raise LeafscoutError(f"{path} was fused for inference, so it cannot be trained. Use the unfused one")
    share = sum(tensor.numel() for tensor in fitting.values()) / sum(t.numel() for t in own.values())
    if share < 0.6:
        raise LeafscoutError(
            f"{path} fits only {share:.0%} of this network's weights, so it is of another model or size. "
            "Give matching weights, or change --model and --size"
        )
    model.load_state_dict(fitting, strict=False)
    log.info("%.0f%% of the weights start from %s", 100 * share, path)


def _place_beside_p2(key: str) -> str:
    """The stride-4 path puts six layers into YOLOv8's neck after layer 15, and a branch first in its head."""
    _, layer, *rest = key.split(".")
    if layer == "22" and rest[0] in ("cv2", "cv3"):
        rest[1] = str(int(rest[1]) + 1)
    return ".".join(["model", str(int(layer) + 6) if int(layer) > 15 else layer, *rest])
