"""The loop that takes frames from every camera, through the models, to alerts."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict
from datetime import datetime
from typing import Any, NamedTuple

from calibration.errors import LeafscoutError
from edge.camera import Camera, Lane
from edge.clock import WallClock
from edge.frame import Frame
from edge.model import smoothed
from edge.mqtt.messages import Alert, AlertDraft, Opinion
from edge.mqtt.uplink import Uplink
from edge.position.locator import Locator
from edge.scouting.finding import Finding
from edge.scouting.pacer import Look
from edge.sight import ADVICE, has_surroundings, is_blank
from edge.window import Window
from engines.runtime.detections import Detections
from engines.runtime.severity import severity

IDLE_S = 0.1
LIVE_OPINIONS_S, FILE_OPINION_S = 1.0, 3.0
"""The wait for second opinions: on all of a camera's frame, which is unwatched meanwhile, or on one alert."""
HEAD_START_S = 0.002
"""A camera's pictures wait this long, which leaves a core and the outbox free for sending their alerts."""


class _Job(NamedTuple):
    camera: Camera
    lane: Lane
    look: Look
    result: Future[Detections]


class Pipeline:
    """Runs on one thread. It never waits on a camera or the broker, so only a back end can hold it up."""

    def __init__(
        self,
        cameras: Sequence[Camera],
        uplink: Uplink,
        locator: Locator,
        clock: WallClock,
        severity: bool = False,
    ) -> None:
        self.progress_s: float | None = None
        """When it last had a result, or had none to wait for. None before it runs."""
        self.opinions_until_s = math.inf
        """No second opinion is waited for beyond this, so that the daemon stops in time."""
        self._severity = severity
        self.wake = threading.Event()
        self.running = self.paused = False
        self.on_view: Callable[[str, Frame, datetime, list[dict[str, Any]]], None] = lambda *_: None
        self.on_alert: Callable[[Alert, bytes], None] = lambda *_: None
        """Both are called on the pipeline's thread, and must return at once."""
        self._changes: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._cameras, self._uplink, self._locator, self._clock = cameras, uplink, locator, clock
        self._jobs: deque[_Job] = deque()
        self._served = 0
        self._scouts = threading.Lock()

    def run(self, stop: threading.Event) -> None:
        """Until every source has ended, or `stop` is set and the frames in flight are done."""
        self.running = True
        try:
            self._loop(stop)
        finally:
            self.running = False

    def between_frames(self, change: Callable[[], None]) -> None:
        """From another thread: have the loop make a change while no frame is in flight, and wait for that."""
        done: Future[None] = Future()
        self._changes.append((change, done))
        self.wake.set()
        while not wait([done], IDLE_S).done:
            if not self.running:
                raise LeafscoutError("the daemon is stopping, so the change takes effect at its next start")

    def refresh(self, paused: bool) -> None:
        """Between frames: follow changes in the models, and pause or resume."""
        self.paused = paused
        for camera in self._cameras:
            camera.paused = paused
            with self._scouts:
                for lane in camera.lanes:
                    self._alert(camera, lane, lane.refresh())
        if paused:
            self.settle()

    def _fit_window(self) -> None:
        depth = max(lane.detector.depth for camera in self._cameras for lane in camera.lanes)
        self._window = Window(depth, [camera.source.live for camera in self._cameras])

    def _make_changes(self) -> None:
        while self._changes:
            change, done = self._changes.popleft()
            change()
            self._fit_window()
            done.set_result(None)

    def _loop(self, stop: threading.Event) -> None:
        self._fit_window()
        while True:
            self.wake.clear()
            while self._jobs and self._jobs[0].result.done():
                self._complete(self._jobs.popleft())
            if not self._jobs:
                self._make_changes()
                self.progress_s = time.monotonic()
                if stop.is_set() or all(camera.source.ended for camera in self._cameras):
                    return
            for camera in self._cameras:
                if camera.unsettled and camera.lost and all(job.camera is not camera for job in self._jobs):
                    self._settle(camera)
            if stop.is_set() or self._changes or len(self._jobs) >= self._window.size or not self._feed():
                self.wake.wait(IDLE_S)

    def settle(self) -> None:
        """Alert what the scouts still hold. Another thread may call it while a back end hangs."""
        for camera in self._cameras:
            self._settle(camera)

    def _feed(self) -> bool:
        """Look at a frame of each camera, the least served first, until one goes to a back end."""
        fed = False
        for camera in sorted(self._cameras, key=lambda camera: camera.share):
            if self.paused:
                # A file waits. A camera is still watched, so that its faults and its live view are known.
                if camera.source.live and (frame := camera.take()) is not None:
                    self.on_view(camera.name, frame, self._clock.at(frame.captured_s), [])
            elif (frame := camera.take()) is not None:
                fed = True
                if passes := self._start(camera, frame):
                    # Time that a camera had no use for is not saved up.
                    self._served = max(camera.share, self._served)
                    camera.share = self._served + passes
                    break
        return fed

    def _start(self, camera: Camera, frame: Frame) -> int:
        """How many passes through a network this frame takes: none if it shows nothing new."""
        if camera.condition()[0] not in ADVICE:
            self._locator.cover(frame, camera.mount)
        passes = 0
        for lane in camera.lanes:
            look = lane.scout.look(frame)
            if look.infer:
                passes += len(lane.detector.windows(frame.size))
                result = lane.detector.submit(frame.image)
                self._window.watch(result, ahead=len(self._jobs))
                result.add_done_callback(lambda _: self.wake.set())
                self._jobs.append(_Job(camera, lane, look, result))
        return passes

    def _complete(self, job: _Job) -> None:
        camera, lane, frame = job.camera, job.lane, job.look.frame
        found = job.result.result()
        if len(found) and is_blank(frame.image):
            # Models that never met a bare picture in training take it for one large lesion.
            found = found.select(has_surroundings(frame.image, found.xyxy))
        self.progress_s = time.monotonic()
        with self._scouts:
            camera.unsettled = True
            self._alert(camera, lane, lane.scout.see(job.look, found))
        bundle = lane.model.bundle
        record = found.select(found.scores >= bundle.manifest.conf).as_record(
            _origin(camera, frame), frame.index
        )
        record.update(camera=camera.name, model=bundle.model_id, time=self._clock.at(frame.captured_s))
        self._uplink.detections(record)
        self.on_view(camera.name, frame, record["time"], record["detections"])
        lane.model.note(found.timing_ms)
        camera.result_age_ms = smoothed(camera.result_age_ms, (time.monotonic() - frame.captured_s) * 1e3)
        camera.inferences += 1

    def _settle(self, camera: Camera) -> None:
        with self._scouts:
            camera.unsettled = False
            for lane in camera.lanes:
                self._alert(camera, lane, lane.scout.finish())

    def _alert(self, camera: Camera, lane: Lane, findings: list[Finding]) -> None:
        began_s = time.monotonic()
        # One flush serves them all, unless an alert would wait in memory while the next is worked on.
        slow = lane.model.adviser is not None or self._severity
        for together in [[finding] for finding in findings] if slow else [findings]:
            self._send(camera, lane, together, began_s)

    def _send(self, camera: Camera, lane: Lane, findings: list[Finding], began_s: float) -> None:
        drafts: dict[Finding, AlertDraft] = {}
        for finding in findings:
            frame = finding.frame
            position = self._locator.locate(frame, finding.xyxy, camera.mount)
            if self._locator.is_repeat(finding.label, position):
                continue
            x1, y1, x2, y2 = (round(edge, 1) for edge in finding.xyxy)
            drafts[finding] = AlertDraft(
                camera=camera.name,
                source=_origin(camera, frame),
                time=self._clock.at(frame.captured_s),
                clock_trusted=self._clock.trusted(),
                frame=frame.index,
                label=finding.label,
                score=round(finding.score, 4),
                box=(x1, y1, x2, y2),
                photo_box=finding.photo_box,
                sightings=finding.sightings,
                model=lane.model.bundle.model_id,
                position=position,
                severity=severity(frame.image, finding.label, finding.xyxy) if self._severity else None,
                second_opinion=self._opinion(lane, finding, began_s),
            )
        if not drafts:
            return
        alerts = self._uplink.alerts(list(drafts.values()))
        if camera.source.live:
            time.sleep(HEAD_START_S)
        for finding, alert in zip(drafts, alerts, strict=True):
            photo = finding.photo()
            self._uplink.picture(alert, photo)
            self.on_alert(alert, photo)
            camera.alerts += 1

    def _opinion(self, lane: Lane, finding: Finding, began_s: float) -> Opinion | None:
        if lane.model.adviser is None:
            return None
        live = any(camera.source.live for camera in self._cameras)
        deadline_s = began_s + LIVE_OPINIONS_S if live else time.monotonic() + FILE_OPINION_S
        opinion = lane.model.adviser.ask(finding, min(deadline_s, self.opinions_until_s))
        self.progress_s = time.monotonic()  # A photo with many findings is no hang.
        return Opinion(**asdict(opinion)) if opinion else None


def _origin(camera: Camera, frame: Frame) -> str:
    return str(frame.photo or camera.source.name)
