"""Follows objects through one scene, with the camera's motion taken out."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from calibration.boxes import iou
from edge.frame import Frame
from edge.scouting.motion import Move
from edge.scouting.pacer import Look
from engines.runtime.detections import Detections

SAME_OBJECT_IOU = 0.5
"""Boxes of one frame that overlap this much are one object, whatever their labels."""
MATCH_IOU = 0.3
EVIDENCE_LOOKS = 32
MAX_TRACKS = 2000
_PARALLAX = 0.25
"""How far an object may stray from the scene's motion, as a share of that motion: leaves differ in depth."""
_MOST_SLACK = 0.05
_MEMORY_FRAMES = 1.5
"""How many widths or heights out of view an object is remembered, for a robot that backs up."""
_FRESH_S = 0.2
GONE_S = 2.0
"""A reported object is forgotten once something else has been in its place for this long."""


@dataclass(frozen=True, slots=True, eq=False)
class View:
    frame: Frame
    score: float
    xyxy: np.ndarray
    worth: float = 1.0


@dataclass(slots=True, eq=False)
class Track:
    xyxy: np.ndarray
    """Where it should be in the latest frame, which may be out of view."""
    born_s: float
    seen_s: float = 0.0
    evidence: deque[dict[int, float]] = field(default_factory=lambda: deque(maxlen=EVIDENCE_LOOKS))
    """Its score for each class id, in each recent look that it was in view for. A miss is empty."""
    views: dict[int, View] = field(default_factory=dict)
    """The best view for each class id that has passed its threshold."""
    strayed: float = 0.0
    """Pixels that the scene has moved since it was last seen."""
    in_view: float = 1.0
    """The share of it that is inside the frame."""
    patch: np.ndarray | None = None
    """How it looked when last seen."""
    absent_s: float | None = None
    """Since when a still camera has shown something else in its place."""
    reported: int | None = None
    """The class id that it was reported as."""

    def vote(self) -> tuple[int, float]:
        """The class id with the highest sum of scores, and that sum."""
        totals: defaultdict[int, float] = defaultdict(float)
        for scores in self.evidence:
            for class_id, score in scores.items():
                totals[class_id] += score
        return max(totals.items(), key=lambda item: item[1], default=(0, 0.0))


@dataclass(frozen=True, slots=True, eq=False)
class Sighting:
    """One object in one frame, with the detector's row for each class id that it was given."""

    xyxy: np.ndarray
    rows: dict[int, int]


def group(detections: Detections) -> list[Sighting]:
    """Merge the boxes that the detector gave to one object, the highest score leading."""
    same = iou(detections.xyxy, detections.xyxy) >= SAME_OBJECT_IOU
    leaders: dict[int, Sighting] = {}
    for row, class_id in enumerate(detections.class_ids.tolist()):
        leader = next((int(other) for other in np.flatnonzero(same[row, :row]) if other in leaders), row)
        sighting = leaders.setdefault(leader, Sighting(detections.xyxy[row].astype(float), {}))
        sighting.rows.setdefault(class_id, row)
    return list(leaders.values())


def cut_edges(xyxy: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Which of a box's four edges are at the frame's border, so that the object may go on beyond."""
    margin = 0.01 * max(size)
    return np.array(
        [xyxy[0] < margin, xyxy[1] < margin, xyxy[2] > size[0] - margin, xyxy[3] > size[1] - margin]
    )


class Tracker:
    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.looks = 0

    def update(
        self, look: Look, move: Move, sightings: list[Sighting]
    ) -> list[tuple[Track, Sighting | None]]:
        """Each track with what was seen of it in this frame. New objects get new tracks."""
        self.looks += 1
        self._forget(look)
        if self.tracks:
            self._move(move, look, sightings)
        matched = self._match(sightings, look)
        for index in sorted(set(range(len(sightings))) - set(matched.values())):
            matched[len(self.tracks)] = index
            self.tracks.append(Track(sightings[index].xyxy, look.clock_s))
        pairs = [(t, sightings[matched[n]] if n in matched else None) for n, t in enumerate(self.tracks)]
        for track, sighting in pairs:
            if sighting is not None:
                _correct(track, sighting.xyxy, look)
                track.patch = move.now.patch(track.xyxy)
            elif track.in_view <= 0.5 or look.guessed or not move.still or _still_there(track, move):
                track.absent_s = None
            elif track.absent_s is None:
                track.absent_s = look.clock_s
        return pairs

    def _forget(self, look: Look) -> None:
        size = look.frame.size

        def gone(track: Track) -> bool:
            if track.views:
                return False
            if track.reported is None:
                return not track.in_view or not any(track.evidence)
            replaced = track.absent_s is not None and look.clock_s - track.absent_s > GONE_S
            return replaced or _out_of_reach(track.xyxy, size)

        self.tracks = [track for track in self.tracks if not gone(track)][-MAX_TRACKS:]

    def _move(self, move: Move, look: Look, sightings: list[Sighting]) -> None:
        size = look.frame.size
        before = np.array([track.xyxy for track in self.tracks])
        centres = _centres(before)
        # Before a still camera, whatever passes in front of a hidden object would carry its track off.
        fresh = np.array([look.clock_s - track.seen_s < _FRESH_S for track in self.tracks])
        moved = move.carry(centres, fresh | (not move.still))
        if look.guessed and sightings and fresh.any():
            moved += _common_offset(moved[fresh], _centres(np.array([s.xyxy for s in sightings])), max(size))
        half = (before[:, 2:] - before[:, :2]) / 2 * move.zoom
        after = np.hstack([moved - half, moved + half])
        inside = np.clip(after, 0, size * 2)
        shares = (inside[:, 2:] - inside[:, :2]).prod(axis=1) / np.maximum(4 * half.prod(axis=1), 1e-9)
        distances = np.hypot(*(moved - centres).T)
        for track, box, share, distance in zip(
            self.tracks, after, shares.tolist(), distances.tolist(), strict=True
        ):
            track.xyxy, track.in_view = box, share
            track.strayed += distance

    def _match(self, sightings: list[Sighting], look: Look) -> dict[int, int]:
        """The index of a sighting for each index of a track, the likeliest pairs first."""
        if not self.tracks or not sightings:
            return {}
        size = look.frame.size
        seen = np.array([sighting.xyxy for sighting in sightings])
        expected = np.array([track.xyxy for track in self.tracks])
        strayed = np.array([track.strayed for track in self.tracks]) / max(size)
        slack = np.minimum(0.005 + _PARALLAX * strayed, _MOST_SLACK) * max(size)
        likeness = _likeness(np.clip(expected, 0, size * 2), seen, slack)
        pairs = np.argwhere(likeness >= MATCH_IOU)
        # An object that is being followed goes before one that was last seen there.
        likeness *= np.array(
            [[1.0 if look.clock_s - track.seen_s < _FRESH_S else 0.75] for track in self.tracks]
        )
        matched: dict[int, int] = {}
        taken = set()
        for track, sighting in pairs[np.argsort(-likeness[tuple(pairs.T)], kind="stable")].tolist():
            if track not in matched and sighting not in taken:
                matched[track] = sighting
                taken.add(sighting)
        return matched


def _centres(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def _common_offset(expected: np.ndarray, seen: np.ndarray, side: int) -> np.ndarray:
    """The small shift that most boxes agree on, for when the picture itself gives nothing to follow."""
    offsets = (seen[:16] - expected[:16, None]).reshape(-1, 2)
    lengths = np.hypot(*offsets.T) / side
    agreeing = (np.abs(offsets - offsets[:, None]).max(axis=2) < 0.01 * side).sum(axis=1)
    best = np.argmax(np.where(lengths < 0.1, agreeing - lengths, -1))
    return offsets[best] * (lengths[best] < 0.1)


def _out_of_reach(xyxy: np.ndarray, size: tuple[int, int]) -> bool:
    x1, y1, x2, y2 = xyxy.tolist()
    beyond = max(-x2 / size[0], x1 / size[0] - 1, -y2 / size[1], y1 / size[1] - 1)
    return beyond > _MEMORY_FRAMES or not 1e-3 < (x2 - x1) / size[0] < 10


def _likeness(expected: np.ndarray, seen: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """IoU once each expected box has slid up to its slack towards each seen one, less a toll for sliding."""
    offset = _centres(seen) - _centres(expected)[:, None]
    distance = np.maximum(np.linalg.norm(offset, axis=2), 1e-9)
    slid = np.minimum(distance, slack[:, None])
    boxes = expected[:, None] + np.tile(offset * (slid / distance)[..., None], 2)
    shared = (
        (np.minimum(boxes[..., 2:], seen[:, 2:]) - np.maximum(boxes[..., :2], seen[:, :2]))
        .clip(0)
        .prod(axis=2)
    )
    both = (boxes[..., 2:] - boxes[..., :2]).prod(axis=2) + (seen[:, 2:] - seen[:, :2]).prod(axis=1)
    return shared / np.maximum(both - shared, 1e-9) * (1 - 0.3 * slid / slack[:, None])


def _correct(track: Track, seen: np.ndarray, look: Look) -> None:
    cut = cut_edges(seen, look.frame.size)
    outermost = np.concatenate([np.minimum(track.xyxy[:2], seen[:2]), np.maximum(track.xyxy[2:], seen[2:])])
    track.xyxy = np.where(cut, outermost, seen)
    track.seen_s, track.strayed, track.absent_s = look.clock_s, 0.0, None


def _still_there(track: Track, move: Move) -> bool:
    """Tells an object that the detector has missed from one that has been taken away."""
    return track.patch is None or move.now.shows(track.patch, track.xyxy)
