"""The daemon: starts the parts, watches the pipeline from outside it, and tells the broker and systemd."""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack

from calibration.errors import LeafscoutError
from edge.camera import Camera
from edge.clock import WallClock, wall_now
from edge.config import Config
from edge.fleet.agent import Agent
from edge.fleet.messages import FleetStatus
from edge.fleet.roster import Roster
from edge.model import advisers, read_models
from edge.mqtt.uplink import Uplink
from edge.notify import notify
from edge.pipeline import Pipeline
from edge.position.locator import Locator
from edge.sight import ADVICE
from edge.sources import Source, open_source
from edge.status import State, Status, overall, temperature_c

log = logging.getLogger(__name__)

TICK_S = 0.1
STALL_S = 5.0
"""With no result for this long, the status says `stalled` and the watchdog goes unfed."""
MAX_START_S = 2 * 3600
"""Room for a first engine build on a small Jetson."""
STOP_S, LAST_SEND_S = 1.5, 0.5
"""For the frames in flight, and the last alerts. With the sources and the uplink, that is under 5 s."""
BROKER_AWAY_S = 10.0
NO_SOURCE = "no camera is set: give --source, or a [cameras.NAME] table in the configuration file"


class Daemon:
    """Runs once, on any thread. `sources` stand in for those of the cameras with the same names."""

    def __init__(self, config: Config, sources: Mapping[str, Source] | None = None) -> None:
        if not config.cameras:
            raise LeafscoutError(NO_SOURCE)
        self.config = config
        self.models = read_models(config)
        self._advisers = advisers(self.models.values())
        self.cameras: list[Camera] = []
        self._sources = sources or {}
        self._clock = WallClock()
        self._stop = threading.Event()
        self._worker = threading.Thread(target=self._work, name="pipeline", daemon=True)
        self._status_lock = threading.Lock()
        self._started_s = time.monotonic()
        self._failure: BaseException | None = None
        self._draining = self._ready = self._installing = False
        self._told: dict[str | None, tuple[str, str | None]] = {}
        self._told_fleet = FleetStatus()
        self._status_due_s = self._notify_due_s = 0.0

    def run(self) -> int:
        """Until `stop` or the files' end. 1 if a file or an alert was lost. Raises if a model fails."""
        with ExitStack() as stack:
            self._open(stack)
            self._worker.start()
            try:
                self._supervise()
            finally:
                self._wind_down()
        if self._failure is not None:
            raise self._failure
        unreadable = any(camera.condition()[0] == "unreadable" for camera in self.cameras)
        return int(unreadable or self._uplink.lost > 0)

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stop.set()

    @property
    def stuck(self) -> bool:
        """After `run`: whether a thread is still in a library, where Python's exit could hang or crash."""
        return (
            self._worker.is_alive()
            or self._installing
            or any(adviser.busy for adviser in self._advisers)
            or any(camera.source.reading for camera in self.cameras)
        )

    def status(self) -> Status:
        with self._status_lock:
            cameras = {camera.name: camera.status() for camera in self.cameras}
        state, problem = self._condition()
        return Status(
            device=self.config.device_id,
            time=wall_now(),
            expires_s=3 * max(1.0, self.config.status_s),
            clock_trusted=self._clock.trusted(),
            clock_steps=self._clock.steps,
            uptime_s=round(time.monotonic() - self._started_s, 1),
            state=state,
            problem=problem,
            fps=round(sum(camera.fps for camera in cameras.values()), 1),
            cameras=cameras,
            models={name: model.status() for name, model in self.models.items()},
            delivery=self._uplink.health(),
            position=self._locator.health(),
            fleet=self._agent.status(),
            temperature_c=temperature_c(),
        )

    def _open(self, stack: ExitStack) -> None:
        config = self.config
        stack.callback(self._close_sources)
        for name, settings in config.cameras.items():
            try:
                source = self._sources.get(name) or open_source(settings.source, settings.size, settings.fps)
            except LeafscoutError as error:
                raise LeafscoutError(f"{name}: {error}") from None
            models = [self.models[model] for model in config.models_of(name)]
            self.cameras.append(Camera(name, settings, source, models))
        self._uplink = stack.enter_context(
            Uplink(config.mqtt, config.outbox, config.device_id, config.state_dir)
        )
        self._locator = stack.enter_context(Locator(config.position, config.state_dir))
        self._pipeline = Pipeline(self.cameras, self._uplink, self._locator, self._clock, config.severity)
        self._roster = Roster(config, self.models)
        self._agent = stack.enter_context(Agent(config, self._roster, self._uplink, self._pipeline))
        if config.metrics.port:
            from edge.metrics import serve_metrics

            stack.enter_context(serve_metrics(config.metrics.host, config.metrics.port, self.status))
        # Cameras connect, and files decode, while the models load.
        for camera in self.cameras:
            camera.source.start(self._pipeline.wake)

    def _work(self) -> None:
        try:
            self._agent.restore()
            for model in self.models.values():
                model.load()
            for adviser in self._advisers:
                adviser.load()
            self._pipeline.run(self._stop)
            self._pipeline.settle()
            self._draining = True
            self._uplink.drain(BROKER_AWAY_S, self._stop)
            for model in self.models.values():
                model.close()
            for adviser in self._advisers:
                adviser.close()
        except BaseException as error:
            self._failure = error

    def _supervise(self) -> None:
        while self._worker.is_alive() and not self._stop.is_set():
            if self._pipeline.progress_s is None and time.monotonic() - self._started_s > MAX_START_S:
                self._failure = LeafscoutError("the model did not load in 2 hours: try `leafscout compile`")
                return
            if self._without_progress_s() > self.config.hang_s:
                self._failure = LeafscoutError(
                    f"the back end has given no result for {self.config.hang_s:g} s: check the GPU, or raise "
                    "hang_s if one frame really takes that long"
                )
                return
            self._report()
            self._notify()
            self._worker.join(TICK_S)

    def _wind_down(self) -> None:
        notify(STOPPING=1)
        self._stop.set()
        self._pipeline.opinions_until_s = time.monotonic() + STOP_S / 2
        self._pipeline.wake.set()
        if self._pipeline.progress_s is not None:
            self._worker.join(STOP_S)
        self._pipeline.settle()
        deadline_s = time.monotonic() + LAST_SEND_S
        while (link := self._uplink.health()).backlog and link.connected and time.monotonic() < deadline_s:
            time.sleep(0.005)
        self._installing = self._agent.installing
        if self._failure is None:
            self._roster.acquit()
        self._report(force=True)
        if self._pipeline.progress_s is not None:
            self._sum_up()

    def _sum_up(self) -> None:
        alerts = sum(camera.alerts for camera in self.cameras)
        frames = sum(camera.frames for camera in self.cameras)
        inferences = sum(camera.inferences for camera in self.cameras)
        log.info("Frames: %d, inferred: %d, alerts: %d", frames, inferences, alerts)
        delivery = self._uplink.health()
        if delivery.backlog and delivery.durable:
            waiting = "1 alert waits" if delivery.backlog == 1 else f"{delivery.backlog} alerts wait"
            log.warning("%s on disk, in %s, for the next run to send", waiting, self.config.state_dir)

    def _close_sources(self) -> None:
        for wait_s in (0.0, 0.4 / max(1, len(self.cameras))):
            for camera in self.cameras:
                camera.source.close(wait_s)

    def _without_progress_s(self) -> float:
        progress_s = self._pipeline.progress_s
        return 0.0 if progress_s is None or self._draining else time.monotonic() - progress_s

    def _condition(self) -> tuple[State, str | None]:
        if self._failure is not None:
            known = isinstance(self._failure, LeafscoutError)
            return "failed", str(self._failure) if known else f"{type(self._failure).__name__}: see the log"
        if self._stop.is_set():
            return "stopped", None
        if self._pipeline.progress_s is None:
            return "starting", None
        if self._without_progress_s() > min(STALL_S, self.config.hang_s / 2):
            return "stalled", "the back end gives no results"
        conditions = {camera.name: camera.condition() for camera in self.cameras}
        problems = [f"{name}: {problem}" for name, (_, problem) in conditions.items() if problem]
        problems += filter(
            None, (self._uplink.health().problem, self._locator.health().problem, self._roster.problem)
        )
        problems += filter(None, (adviser.problem for adviser in self._advisers))
        state = overall((state for state, _ in conditions.values()), bool(problems))
        return state, problems[0] if problems else None

    def _report(self, force: bool = False) -> None:
        """Publish the status when it is due or has changed, and log each camera's changes."""
        now: dict[str | None, tuple[str, str | None]] = {it.name: it.condition() for it in self.cameras}
        for name, (state, problem) in now.items():
            before = self._told.get(name, ("starting", None))
            if problem and (state, problem) != before:
                log.warning("%s: %s", name, problem)
            elif state == "ok" and before[0] in ("missing", *ADVICE):
                log.info("%s: working again", name)
        now[None] = self._condition()
        fleet = self._agent.status()
        if force or now != self._told or fleet != self._told_fleet or time.monotonic() >= self._status_due_s:
            status = self.status()
            self._uplink.status(status, status.expires_s)
            self._told_fleet = fleet
            self._told, self._status_due_s = now, time.monotonic() + self.config.status_s

    def _notify(self) -> None:
        if not self._ready and self._pipeline.progress_s is not None:
            self._ready, self._notify_due_s = True, 0.0
            notify(READY=1)
        if time.monotonic() < self._notify_due_s:
            return
        self._notify_due_s = time.monotonic() + min(1.0, self.config.status_s)
        state, problem = self._told[None]
        if not self._ready:
            notify(EXTEND_TIMEOUT_USEC=60_000_000, STATUS="Loading the model; a first build takes minutes")
        elif state == "stalled":
            notify(STATUS=f"{state}: {problem}")
        else:
            notify(WATCHDOG=1, STATUS=f"{state}: {problem}" if problem else state)
