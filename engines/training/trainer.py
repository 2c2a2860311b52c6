"""Ultralytics' detection trainer, with the recipe's network, teacher, precision and way of resuming."""

import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import torch
import ultralytics
from torch.nn import functional
from tqdm import tqdm
from ultralytics.data.dataset import YOLODataset
from ultralytics.models.yolo.detect import DetectionTrainer, DetectionValidator
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.torch_utils import init_seeds

from engines.training import folder, network
from engines.training.base import Diverged
from engines.training.forward import Forward, Outputs, first_join, replayed
from engines.training.hardware import Hardware
from engines.training.muon import Muon
from engines.training.recipe import Recipe
from engines.training.teacher import Teacher, TracedDataset

log = logging.getLogger(__name__)

_SCORES = {"precision": "precision", "recall": "recall", "map50": "mAP50", "map50-95": "mAP50-95"}
# On a GPU an epoch can take less time than saving it.
GPU_SAVES_EVERY_S = 30


def _ultralytics_settings(recipe: Recipe, hardware: Hardware, out: Path) -> dict[str, Any]:
    same = ("imgsz", "epochs", "batch", "momentum", "weight_decay", "warmup_epochs", "seed")
    return {
        **{key: getattr(recipe, key) for key in (*same, "mosaic", "mixup", "scale")},
        "model": f"{network.layout_name(recipe)}.yaml",
        "data": str(out / "data" / "data.yaml"),
        "save_dir": str(out),
        "device": hardware.device,
        "optimizer": "AdamW" if recipe.optimizer == "Muon" else recipe.optimizer,
        "lr0": recipe.lr,
        "cls": recipe.class_weight,
        "cos_lr": recipe.cosine,
        "nbs": recipe.nominal_batch or recipe.batch,
        "warmup_bias_lr": 0.1 if recipe.optimizer == "SGD" else 0.0,
        "close_mosaic": min(recipe.close_mosaic, recipe.epochs // 3),
        "flipud": 0.5 * recipe.any_way_up,
        "cache": "ram",
        "workers": min(hardware.threads, 8),
        "patience": 0,
        "deterministic": False,
        # Its check of mixed precision downloads a model, and its plots download a font.
        "amp": False,
        "plots": False,
    }


def turn(batch: dict[str, Any]) -> None:
    """Mirror a batch about its diagonal. With the two flips, this gives every right-angled turn."""
    batch["img"] = batch["img"].transpose(2, 3)
    batch["bboxes"] = batch["bboxes"][:, [1, 0, 3, 2]]
    if "semantic_mask" in batch:
        batch["semantic_mask"] = batch["semantic_mask"].transpose(1, 2)


class Trainer(DetectionTrainer):
    """Trains on `out/data`, from where `state` left off.

    Ultralytics' own resume restarts from averaged half-precision weights, in a file that a kill can cut.
    """

    def __init__(
        self,
        recipe: Recipe,
        names: Sequence[str],
        hardware: Hardware,
        out: Path,
        state: dict[str, Any],
        on_epoch: Callable[[dict[str, float]], None] | None = None,
    ) -> None:
        self.on_epoch, self._saved = on_epoch, time.monotonic()
        self.recipe, self.hardware, self.out, self.state = recipe, hardware, out, state
        self.names = dict(enumerate(names))
        self.teacher: Teacher | None = None
        self.model: Any
        super().__init__(overrides=_ultralytics_settings(recipe, hardware, out))
        # Ultralytics has just left one core idle, which is half of a small machine.
        torch.set_num_threads(hardware.threads)

    def run_callbacks(self, event: str) -> None:
        """Only our own. Ultralytics' would report to any experiment tracker that is installed."""
        if hook := getattr(self, f"_{event}", None):
            hook()

    def get_dataset(self) -> dict[str, Any]:
        splits = {name: str(self.out / "data" / "images" / name) for name in ("train", "val")}
        return {**splits, "names": self.names, "nc": len(self.names), "channels": 3}

    def build_dataset(self, img_path: str, mode: str = "train", batch: int | None = None) -> YOLODataset:
        if mode != "train" or not self.teacher:
            return super().build_dataset(img_path, mode, batch)
        dataset = TracedDataset(
            img_path=img_path,
            imgsz=self.args.imgsz,
            batch_size=batch,
            hyp=copy(self.args),
            cache="ram",
            data=self.data,
        )
        self.teacher.study(list(map(Path, dataset.im_files)), self.hardware.bfloat16)
        return dataset

    def get_validator(self) -> DetectionValidator:
        return DetectionValidator(self.test_loader, save_dir=self.save_dir, args=copy(self.args))

    def setup_model(self) -> None:
        model = network.build_network(self.recipe, len(self.names))
        model.names = self.names
        log.info("%s", network.describe(self.recipe, model))
        if not self.state["history"] and (weights := network.find_start_weights(self.recipe)):
            network.start_from(model, weights)
        if self.recipe.teacher != "none":
            channels = model.model[first_join(model).i + 1].cv1.conv.in_channels
            self.teacher = Teacher(self.recipe, channels, self.device)
        self.model = model.to(memory_format=self.hardware.memory_format)

    def build_optimizer(self, *args: Any, **options: Any) -> torch.optim.Optimizer:
        optimizer = super().build_optimizer(*args, **options)
        if self.teacher:
            like_weights = {**optimizer.param_groups[0], "param_group": "projector"}
            optimizer.add_param_group({**like_weights, "params": list(self.teacher.projector.parameters())})
        if self.recipe.optimizer == "Muon":
            return Muon(optimizer.param_groups, self.hardware.bfloat16)
        return optimizer

    def optimizer_step(self) -> None:
        if self.teacher:  # Ultralytics clips only the model's gradients, to this same norm.
            torch.nn.utils.clip_grad_norm_(self.teacher.projector.parameters(), 10.0)
        super().optimizer_step()

    def _parts(self) -> dict[str, Any]:
        parts = {"model": self.model, "ema": self.ema.ema, "optimizer": self.optimizer}
        return {**parts, "projector": self.teacher.projector} if self.teacher else parts

    def resume_training(self, _: None) -> None:
        if self.state["history"]:
            for name, part in self._parts().items():
                part.load_state_dict(self.state[name])
            self.ema.updates = self.state["ema_updates"]
            self.start_epoch = len(self.state["history"])
            log.info("Resuming after epoch %d", self.start_epoch)

    def _on_train_start(self) -> None:
        # Only now, so that the moving average, which is what gets saved, was copied without these.
        self.model.criterion = self.model.init_criterion()
        self.model.loss = self._loss
        forward = Forward(self.model, self.hardware)
        self._run: Callable[[torch.Tensor], Outputs] = forward
        if self.device.type == "cuda" and self.accumulate == 1:
            side = self.recipe.imgsz
            sample = torch.rand(self.train_loader.batch_size, 3, side, side, device=self.device)
            self._run = replayed(forward, sample.contiguous(memory_format=self.hardware.memory_format))
        ramp = self.ema.decay
        self.ema.decay = lambda updates: min(ramp(updates), self.recipe.ema)

    def _on_train_epoch_start(self) -> None:
        # Each epoch has its own seed, or every resume would replay the first epoch's batches.
        seed = random.Random(f"{self.recipe.seed} {self.epoch}").getrandbits(32)
        init_seeds(seed)
        # Worker processes, which only a GPU has, take longer to restart than a short epoch does.
        if self.epoch == self.start_epoch or not self.train_loader.num_workers:
            self.train_loader.generator.manual_seed(seed)
            self.train_loader.reset()
        self.args.val = (self.epoch + 1) % self.recipe.validate_every == 0
        self._scores: dict[str, float] = {}
        self._started = time.monotonic()
        self._bar = tqdm(
            total=len(self.train_loader), desc=f"Epoch {self.epoch + 1}", leave=False, disable=None
        )

    def preprocess_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch = super().preprocess_batch(batch)
        if (side := self.recipe.imgsz_at(self.epoch)) != self.recipe.imgsz:
            batch["img"] = functional.interpolate(batch["img"], (side, side), mode="bilinear")
        if self.recipe.any_way_up and random.random() < 0.5:
            turn(batch)
        batch["img"] = batch["img"].contiguous(memory_format=self.hardware.memory_format)
        return batch

    def _loss(self, batch: dict[str, Any]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        images = batch["img"]
        boxes, scores, features, *levels = self._run(images)
        losses, parts = self.model.criterion({"boxes": boxes, "scores": scores, "feats": levels}, batch)
        if not self.teacher:
            return losses, parts
        lesson = self.teacher.disagreement(batch["semantic_mask"], features)
        weight = self.teacher.weight_at(self.epoch) * len(images)
        return losses.sum() + weight * lesson, {**parts, "teacher_loss": lesson.detach()}

    def _on_train_batch_end(self) -> None:
        self._bar.update()
        if not math.isfinite(self.loss.item()):
            raise Diverged(f"Training diverged in epoch {self.epoch + 1}. Start again with a lower --lr")

    def validate(self) -> tuple[dict[str, float], float]:
        metrics = self.validator(self)
        self._scores = {ours: metrics[f"metrics/{theirs}(B)"] for ours, theirs in _SCORES.items()}
        self._scores["fitness"] = self.recipe.fitness_of(self._scores)
        return metrics, self._scores["fitness"]

    def save_metrics(self, metrics: dict[str, float]) -> None:
        self._bar.close()
        figures = {**{name: float(loss) for name, loss in self.tloss.items()}, **self._scores}
        seconds = time.monotonic() - self._started
        self.state["history"].append({"epoch": self.epoch + 1, "seconds": seconds, **figures})
        listed = ", ".join(f"{name} {value:.3f}" for name, value in figures.items())
        log.info("Epoch %d/%d in %.0f s: %s", self.epoch + 1, self.epochs, seconds, listed)

    def save_model(self) -> bool:
        self.state.update({name: part.state_dict() for name, part in self._parts().items()})
        self.state["ema_updates"] = self.ema.updates
        if folder.best_epoch(self.state["history"]) is self.state["history"][-1]:
            self.state["best"] = deepcopy(self.state["ema"])
        if self.device.type == "cpu" or self.stop or time.monotonic() - self._saved > GPU_SAVES_EVERY_S:
            folder.save(self.out / "state.pt", self.state)
            publish(self.out, self.recipe, list(self.names.values()), self.state)
            self._saved = time.monotonic()
        if self.on_epoch:
            self.on_epoch(self.state["history"][-1])
        return True

    def final_eval(self) -> None:
        """The history has the best epoch's scores already."""


def publish(out: Path, recipe: Recipe, names: Sequence[str], state: dict[str, Any]) -> None:
    """Write the history, and checkpoints in Ultralytics' form."""
    folder.write_history(out, state["history"])
    model: DetectionModel = network.build_network(recipe, len(names)).eval().half()
    model.names, model.nc = dict(enumerate(names)), len(names)
    for file, weights, row in (
        ("last.pt", state["ema"], state["history"][-1]),
        ("best.pt", state.get("best"), folder.best_epoch(state["history"])),
    ):
        if weights:
            model.load_state_dict(weights)
            checkpoint = {
                "model": model,
                "epoch": -1,
                "train_args": {"task": "detect", "imgsz": recipe.imgsz},
                "train_metrics": row,
                "recipe": state["recipe"],
                "version": ultralytics.__version__,
            }
            folder.save(out / "weights" / file, checkpoint)
