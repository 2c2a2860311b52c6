"""Decides what deserves an alert, and when."""

from collections import deque
from dataclasses import replace

import numpy as np

from calibration.boxes import areas, intersections
from edge.frame import Frame
from edge.scouting.finding import Finding
from edge.scouting.pacer import Look, Pacer
from edge.scouting.settings import ScoutingSettings
from edge.scouting.spells import SpellTracker
from edge.scouting.tracks import Sighting, Track, Tracker, View, cut_edges, group
from engines.runtime.detections import Detections
from engines.runtime.manifest import Manifest

FAINT = 0.5
"""A score of this share of the threshold keeps a track going, though it could not raise an alert."""
SUPPORT = 0.6
"""A track's mean score, with misses as zero, must reach this share of the threshold."""
NESTED = 0.7
"""Two boxes of one label are one finding if this share of the smaller lies in the larger."""
CUT_VIEW = 0.7
"""What a view that the frame's border cuts is worth, beside a whole one with the same score."""
MAX_VIEW_BYTES = 64 << 20
MAX_VIEW_AGE_S = 12.0
"""The daemon must still know where the camera was."""


class Scout:
    """One camera's findings with one model.

    Call `look` for every frame, and `see` for each look whose `infer` is true, both in order. `look` may run
    any number of frames ahead, and on another thread.
    """

    def __init__(self, settings: ScoutingSettings, manifest: Manifest, live: bool) -> None:
        self._labels: list[str] = []
        """Those of every model so far, so that a track's class ids outlast a change of model."""
        self._tune(settings, manifest)
        self._cap = settings.max_alerts_per_minute if live else None
        self._pacer = Pacer(settings)
        self._scene, self._tracker = 0, self._new_tracker()
        self._earlier: dict[int, Tracker] = {}
        """The last scene that lasted, in case the camera comes back to it."""
        self._clock_s = 0.0
        self._sent_s: deque[float] = deque()
        self.held_back = 0
        """How many findings the rate cap has kept from being sent."""

    def retune(self, settings: ScoutingSettings, manifest: Manifest) -> list[Finding]:
        """Go on with other thresholds or another model. Gives what was waiting, if a label is lost."""
        lost = {self._labels[class_id] for class_id in self._class_ids} - set(manifest.labels)
        other_task = manifest.task != self._task
        findings = self.finish() if lost or other_task else []
        self._tune(settings, manifest)
        if other_task:
            self._tracker, self._earlier = self._new_tracker(), {}
        return findings

    def _new_tracker(self) -> Tracker:
        return SpellTracker() if self._task == "classify" else Tracker()

    def _tune(self, settings: ScoutingSettings, manifest: Manifest) -> None:
        self._settings, self._task = settings, manifest.task
        self._labels += [label for label in manifest.labels if label not in self._labels]
        ids = [self._labels.index(label) for label in manifest.labels]
        self._class_ids = np.array(ids)

        def by_class_id(thresholds: list[float]) -> list[float]:
            own = dict(zip(ids, thresholds, strict=True))
            return [own.get(class_id, 1.0) for class_id in range(len(self._labels))]

        self._photo_thresholds = by_class_id(settings.photo_thresholds(manifest))
        self._thresholds = by_class_id(settings.track_thresholds(manifest))
        self._healthy = {self._labels.index(label) for label in settings.healthy_labels(manifest)}
        self.conf = FAINT * min(self._thresholds)
        """The lowest score that the detector should pass on."""

    def look(self, frame: Frame) -> Look:
        return self._pacer.look(frame)

    def see(self, look: Look, detections: Detections) -> list[Finding]:
        """The findings that this frame's detections confirm."""
        detections = replace(detections, class_ids=self._class_ids[detections.class_ids])
        floors = FAINT * np.take(self._thresholds, detections.class_ids)
        detections = detections.select(detections.scores >= floors)
        if look.move is None:
            return self._in_photo(look.frame, detections)
        self._clock_s = look.clock_s
        findings = self._cut_to(look.scene) if look.scene != self._scene else []
        for track, sighting in self._tracker.update(look, look.move, group(detections)):
            if track.reported is None:
                self._note(track, sighting, look, detections)
        waiting = [track for track in self._tracker.tracks if track.views]
        ripe = [t for t in waiting if t.in_view < 0.5 or self._clock_s - t.born_s >= self._settings.wait_s]
        # A camera that is fast for its frame rate shows nothing often enough to confirm it.
        findings += self._judge(ripe, hurried=look.move.renewed * (self._settings.sightings + 1) > 1)
        for track in ripe:
            if track.in_view < 0.1 or not any(track.evidence):
                track.views.clear()
            oldest_s = look.frame.stream_s - MAX_VIEW_AGE_S
            track.views = {c: view for c, view in track.views.items() if view.frame.stream_s > oldest_s}
        return self._capped(findings + self._bound_memory())

    def finish(self) -> list[Finding]:
        """What is still waiting. The scout can go on afterwards, and remembers what it has reported."""
        return self._capped(self._settle())

    def _in_photo(self, frame: Frame, detections: Detections) -> list[Finding]:
        findings = []
        passed = detections.select(detections.scores >= np.take(self._photo_thresholds, detections.class_ids))
        for sighting in group(passed):
            class_id, row = next(iter(sighting.rows.items()))
            if class_id not in self._healthy:
                findings.append(
                    self._finding(View(frame, float(passed.scores[row]), sighting.xyxy), class_id, 1)
                )
        return findings

    def _cut_to(self, scene: int) -> list[Finding]:
        lasted = self._tracker.looks > self._settings.sightings
        returned = self._earlier.pop(scene, None)
        # A moment's blur between two views of one scene shows nothing new.
        findings = self._settle() if lasted or returned is None else []
        if lasted:
            self._earlier = {self._scene: self._tracker}
        self._scene, self._tracker = scene, returned or self._new_tracker()
        return findings

    def _settle(self) -> list[Finding]:
        """Judge the scene's waiting tracks on what there is."""
        waiting = [track for track in self._tracker.tracks if track.views]
        findings = self._judge(waiting, hurried=True)
        for track in waiting:
            track.views.clear()
        return findings

    def _note(self, track: Track, sighting: Sighting | None, look: Look, detections: Detections) -> None:
        if sighting is None:
            if track.in_view > 0.5:
                track.evidence.append({})
            return
        scores = {class_id: float(detections.scores[row]) for class_id, row in sighting.rows.items()}
        track.evidence.append(scores)
        worth = CUT_VIEW if cut_edges(sighting.xyxy, look.frame.size).any() else 1.0
        for class_id, score in scores.items():
            best = track.views.get(class_id)
            wanted = score >= self._thresholds[class_id] and class_id not in self._healthy
            if wanted and (best is None or score * worth > best.score * best.worth):
                track.views[class_id] = View(
                    look.frame, score, detections.xyxy[sighting.rows[class_id]], worth
                )

    def _judge(self, tracks: list[Track], hurried: bool = False) -> list[Finding]:
        """Report those that are confirmed, the surest first. `hurried`: no more sightings can come."""
        findings = []
        for track in sorted(tracks, key=lambda track: -track.vote()[1]):
            (class_id, total), looks = track.vote(), len(track.evidence)
            view, sightings = track.views.get(class_id), sum(map(bool, track.evidence))
            if view is None or total < SUPPORT * self._thresholds[class_id] * looks:
                continue
            as_a_photo = hurried and sightings == looks and view.score >= self._photo_thresholds[class_id]
            if sightings >= self._settings.sightings or as_a_photo:
                if not self._is_part_of_a_finding(track, class_id):
                    findings.append(self._finding(view, class_id, sightings))
                track.reported = class_id
                track.views.clear()
        return findings

    def _is_part_of_a_finding(self, track: Track, class_id: int) -> bool:
        others = [t.xyxy for t in self._tracker.tracks if t.reported == class_id and t.absent_s is None]
        box, boxes = track.xyxy[None], np.reshape(others, (-1, 4))
        return bool((intersections(box, boxes)[0] >= NESTED * np.minimum(areas(box), areas(boxes))).any())

    def _bound_memory(self) -> list[Finding]:
        """Let go of the oldest frames that are held as best views, judging their tracks early."""
        waiting = [track for track in self._tracker.tracks if track.views]
        held = {id(view.frame): view.frame for track in waiting for view in track.views.values()}
        frames = sorted(held.values(), key=lambda frame: frame.index)
        room = max(self._settings.sightings, MAX_VIEW_BYTES // frames[0].image.nbytes) if frames else 0
        old = {id(frame) for frame in frames[:-room]}
        tracks = [track for track in waiting if any(id(view.frame) in old for view in track.views.values())]
        findings = self._judge(tracks)
        for track in tracks:
            track.views = {c: view for c, view in track.views.items() if id(view.frame) not in old}
        return findings

    def _finding(self, view: View, class_id: int, sightings: int) -> Finding:
        x1, y1, x2, y2 = view.xyxy.tolist()
        return Finding(view.frame, self._labels[class_id], view.score, (x1, y1, x2, y2), sightings)

    def _capped(self, findings: list[Finding]) -> list[Finding]:
        if self._cap is None:
            return findings
        while self._sent_s and self._clock_s - self._sent_s[0] >= 60:
            self._sent_s.popleft()
        sent = sorted(findings, key=lambda finding: -finding.score)[: self._cap - len(self._sent_s)]
        self._sent_s.extend([self._clock_s] * len(sent))
        self.held_back += len(findings) - len(sent)
        return sent
