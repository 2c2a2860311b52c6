"""From a user's dataset and healthy photos to what Ultralytics trains on."""

import hashlib
import logging
import math
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from calibration.dataset import Dataset, Sample
from calibration.errors import LeafscoutError
from calibration.files import write_atomically
from calibration.images import encode_jpeg, list_images, read_image
from calibration.likeness import Fingerprint, find_pairs, fingerprint_all, group
from calibration.writer import write_yolo
from engines.training.leaves import draw_leaf_boxes, with_leaf_boxes
from engines.training.recipe import Recipe

log = logging.getLogger(__name__)
MAX_REPEATS = 8


def _decode(photos: Iterable[Path]) -> None:
    """Name a damaged photo now. Ultralytics would leave it out, or train on the half that it can read."""
    for photo in photos:
        read_image(photo, min_side=32)


def read_backgrounds(folder: Path) -> Dataset:
    if not folder.is_dir() or not (photos := list_images(folder.resolve())):
        raise LeafscoutError(f"--backgrounds: {folder} is not a folder with photos in it")
    _decode(photos)
    empty = np.empty((0, 4), np.float32), np.empty(0, int)
    return Dataset(folder.resolve(), (), {"all": [Sample(photo, *empty) for photo in photos]}, "images")


def by_content(backgrounds: Dataset | None) -> dict[str, Sample]:
    """Each distinct photo under its SHA-256, in that order, so that names and folders decide nothing."""
    samples = backgrounds.samples if backgrounds else []
    found = {hashlib.sha256(sample.image.read_bytes()).hexdigest(): sample for sample in samples}
    return dict(sorted(found.items()))


def hold_out(backgrounds: Mapping[str, Sample], share: float) -> list[str]:
    """The keys of the photos to keep back. Near-copies go together, or the model would have seen them."""
    keys = list(backgrounds)
    prints = fingerprint_all([sample.image for sample in backgrounds.values()])
    pairs = find_pairs(cast(list[Fingerprint], prints))  # read_backgrounds has decoded them all.
    wanted = min(round(share * len(keys)), len(keys) - 1)
    kept_back: list[str] = []
    for members in group(len(keys), (pair[:2] for pair in pairs)):
        if len(kept_back) + len(members) <= wanted:
            kept_back += [keys[member] for member in members]
    return kept_back


def balanced(samples: Sequence[Sample]) -> list[Sample]:
    """Each photo twice if its rarest class is in a quarter as many photos as the commonest, and so on."""
    photos = Counter(class_id for sample in samples for class_id in set(sample.class_ids))
    most = max(photos.values())
    rarity = (most / min((photos[class_id] for class_id in s.class_ids), default=most) for s in samples)
    return [
        sample
        for sample, times in zip(samples, rarity, strict=True)
        for _ in range(min(round(math.sqrt(times)), MAX_REPEATS))
    ]


def training_set(dataset: Dataset, backgrounds: Sequence[Sample], recipe: Recipe) -> Dataset:
    """The dataset as plain boxes, with the backgrounds among its training photos."""
    if dataset.format == "folders":
        dataset = with_leaf_boxes(dataset)
    splits = {
        name: [Sample(s.image, s.xyxy[~s.crowds], s.class_ids[~s.crowds]) for s in samples]
        for name, samples in dataset.splits.items()
    }
    for name in ("train", "val"):
        if not dataset.count_objects(splits[name]).any():
            raise LeafscoutError(f"{dataset.root} has no labelled objects in its {name} split")
        _decode(sample.image for sample in splits[name])
    for name, objects in zip(dataset.names, dataset.count_objects(splits["train"]), strict=True):
        if not objects:
            log.warning("%r has no objects in the train split, so the model will never find it", name)
    if recipe.balance:
        splits["train"] = balanced(splits["train"])
    if backgrounds:
        repeats = math.ceil(recipe.background_share * len(splits["train"]) / len(backgrounds))
        splits["train"] += list(backgrounds) * min(max(repeats, 1), MAX_REPEATS)
    return replace(dataset, splits=splits)


def digest(dataset: Dataset, backgrounds: Iterable[str]) -> str:
    """Changes with the photos' sizes on disk and with the labels, but not when the dataset is moved."""
    lines = sorted(
        f"{name} {s.image.stat().st_size} {s.class_ids.tolist()} {np.rint(s.xyxy * 997).astype(int).tolist()}"
        for name in ("train", "val")
        for s in dataset.split(name)
    )
    return hashlib.sha256("\n".join([*dataset.names, *lines, *backgrounds]).encode()).hexdigest()


def stage(dataset: Dataset, held_out: Sequence[Sample], out: Path) -> None:
    """Link the photos into `out`, since Ultralytics writes its caches beside whatever it reads."""
    for folder in (out / "data", out / "held-out"):
        shutil.rmtree(folder, ignore_errors=True)
    write_yolo(dataset, out / "data", link=True)
    if dataset.format == "folders":
        write_atomically(out / "leaf-boxes.jpg", encode_jpeg(draw_leaf_boxes(dataset)))
        log.info("Class folders have no boxes, so these are model-labelled. See %s", out / "leaf-boxes.jpg")
    for number, sample in enumerate(held_out, 1):
        (out / "held-out").mkdir(exist_ok=True)
        shutil.copyfile(sample.image, out / "held-out" / f"{number}-{sample.image.name}")
