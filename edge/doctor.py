"""The checks of `leafscout doctor`. Each says what it found, or raises an error that holds the fix."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from calibration.errors import LeafscoutError
from edge import clock
from edge.adviser import Adviser
from edge.config import CameraSettings, Config
from edge.daemon import NO_SOURCE
from edge.fleet.roster import Roster
from edge.model import Model, advisers, read_models
from edge.mqtt.uplink import round_trip
from edge.position.locator import Locator
from edge.sight import ADVICE, CHECK_S, Sight
from edge.sources import open_source
from edge.sources.source import OPEN_TIMEOUT_S
from engines.runtime.backend import has_gpu

MIN_FREE_MIB = 64
WATCH_S = 1.5


class Result(NamedTuple):
    check: str
    verdict: Literal["ok", "warn", "fail"]
    detail: str


class Doubt(LeafscoutError):
    """Worth knowing, but no reason to call the job off."""


def examine(config: Config) -> Iterator[Result]:
    if not config.cameras:
        yield Result("camera", "fail", NO_SOURCE)
    for name, camera in config.cameras.items():
        yield _attempt(_title("camera", name), partial(_camera, camera))
    models: dict[str, Model] = {}
    try:
        models = read_models(config)
    except (LeafscoutError, OSError) as error:
        yield Result("model", "fail", str(error))
    fleet = _attempt("fleet", partial(_fleet, config, models))
    for name, model in models.items():
        yield _attempt(_title("model", name), partial(_model, model))
    for adviser in advisers(models.values()):
        yield _attempt("opinion", partial(_opinion, adviser))
    yield _attempt("gpu", partial(_gpu, config, models))
    yield _attempt("position", partial(_position, config))
    yield _attempt("clock", _clock)
    yield _attempt("disk", partial(_disk, config.state_dir, config.outbox.max_mb))
    yield _attempt("broker", partial(round_trip, config.mqtt, config.device_id))
    yield fleet


def _title(kind: str, name: str) -> str:
    return kind if name == kind else f"{kind} {name}"


def _attempt(name: str, check: Callable[[], str]) -> Result:
    try:
        return Result(name, "ok", check())
    except (LeafscoutError, OSError) as error:
        return Result(name, "warn" if isinstance(error, Doubt) else "fail", str(error))


def _camera(settings: CameraSettings) -> str:
    with open_source(settings.source, settings.size, settings.fps) as source:
        frames = source.frames(patience_s=2 * OPEN_TIMEOUT_S)
        first = last = next(frames)
        if source.live:
            sight = Sight(settings.frozen_s or source.repeat_s)
            sight.watch(first)
            changed = False
            # Watch until the exposure has had time to settle, and the picture has been seen to change.
            for last in frames:
                if source.connections > 1:
                    raise LeafscoutError(f"{source.name} keeps disconnecting: check its cable and its power")
                sight.watch(last)
                changed = changed or not np.array_equal(first.image, last.image)
                watched_s = last.stream_s - first.stream_s
                if sight.fault == "frozen" or (sight.fault and watched_s > 2 * WATCH_S + CHECK_S):
                    raise LeafscoutError(f"{source.name}: {ADVICE[sight.fault]}")
                if changed and not sight.doubt and watched_s >= WATCH_S:
                    break
    fps = (last.index - first.index) / (last.stream_s - first.stream_s) if source.live else source.fps
    return f"{source.name}, {last.size[0]}x{last.size[1]}" + (f" at {fps:.0f} fps" if fps else "")


def _model(model: Model) -> str:
    with closing(model):
        detector = model.load()
        width, height = model.bundle.manifest.input_size
        frame = np.zeros((height, width, 3), np.uint8)
        detector.submit(frame).result()
        started_s = time.perf_counter()
        detector.submit(frame).result()
        took_ms = (time.perf_counter() - started_s) * 1e3
    return f"{detector.description}: self-test passed, {took_ms:.0f} ms a frame"


def _opinion(adviser: Adviser) -> str:
    with closing(adviser):
        adviser.load()
    status = adviser.status()
    if status.problem:
        raise LeafscoutError(status.problem)
    return f"{status.description}: self-test passed"


def _fleet(config: Config, models: dict[str, Model]) -> str:
    """Also puts deployed bundles in place, so that the models that are checked are those that will run."""
    roster = Roster(config, models)
    for name in models:
        roster.restore(name, rehearsal=True)
    if roster.ledger.state.paused:
        raise LeafscoutError("the device is paused, and will detect nothing: `leafscout fleet set --resume`")
    if roster.problem:
        raise Doubt(roster.problem)
    return (
        "obeys the fleet key"
        if config.fleet.public_key
        else "no key is set, so nobody can change it from afar"
    )


def _gpu(config: Config, models: dict[str, Model]) -> str:
    wanted = {model.backend for model in config.models.values()}
    if not has_gpu():
        if "tensorrt" in wanted:
            raise LeafscoutError('no NVIDIA GPU is found: install its driver, or set backend = "cpu"')
        return "no NVIDIA GPU is found, so the models run on the CPU"
    if wanted == {"cpu"}:
        raise Doubt('an NVIDIA GPU lies idle: remove backend = "cpu" to use it')
    if not any(model.detector and model.detector.backend == "tensorrt" for model in models.values()):
        raise LeafscoutError("there is an NVIDIA GPU, but no model runs on it: see the model's line")
    return "TensorRT runs on it"


def _position(config: Config) -> str:
    with Locator(config.position, config.state_dir) as locator:
        return locator.check([camera.mount for camera in config.cameras.values()])


def _clock() -> str:
    now = clock.wall_now()
    reading = f"{now:%Y-%m-%d %H:%M:%S} UTC"
    if now < clock.EARLIEST:
        raise LeafscoutError(
            f"{reading} is wrong, and TLS will fail: set it by NTP or GPS, or fit a clock battery"
        )
    if not clock.kernel_synchronised():
        raise Doubt(f"{reading}, not synchronised, so alerts say clock_trusted: false. Set up NTP or chrony")
    return f"{reading}, synchronised"


def _disk(state_dir: Path, cap_mib: int) -> str:
    # Run by root, it must not leave a folder that the daemon cannot use.
    folder = next(path for path in (state_dir, *state_dir.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(4096))
            os.fsync(probe.fileno())
    except OSError as error:
        raise LeafscoutError(
            f"cannot write in {folder} ({error.strerror}): choose another state_dir"
        ) from None
    free_mib = shutil.disk_usage(folder).free >> 20
    found = f"{state_dir} has {free_mib:,} MiB free"
    if free_mib < MIN_FREE_MIB:
        raise LeafscoutError(f"{found}: make room, or choose another state_dir")
    if free_mib < cap_mib:
        raise Doubt(f"{found}, and the outbox may take {cap_mib:,}: make room, or lower outbox.max_mb")
    return found
