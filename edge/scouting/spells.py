"""Follows a classifier's verdicts through one scene.

Its box is always the whole frame, so there is no object to follow. A track is a spell instead: the looks in
which one label keeps coming, until the label has stayed away or the camera has moved on.
"""

from dataclasses import dataclass, replace

import numpy as np

from edge.scouting.motion import STILL, Move
from edge.scouting.pacer import Look
from edge.scouting.tracks import GONE_S, Sighting, Track, Tracker

SPAN = 1.25
"""How many widths or heights of the frame a spell lasts. One leaf takes a little over one to pass."""
MISSES = 3
"""A label that is back within this many looks has only flickered."""


@dataclass(slots=True, eq=False)
class _Spell:
    track: Track
    motion: np.ndarray
    """Since it began."""
    misses: int = 0


class SpellTracker(Tracker):
    def __init__(self) -> None:
        super().__init__()
        self._spells: dict[int, _Spell] = {}

    def update(
        self, look: Look, move: Move, sightings: list[Sighting]
    ) -> list[tuple[Track, Sighting | None]]:
        self.looks += 1
        seen = {class_id: sighting for sighting in sightings for class_id in sighting.rows}
        for class_id, spell in self._spells.items():
            track, spell.motion = spell.track, move.motion @ spell.motion
            spell.misses = 0 if class_id in seen else spell.misses + 1
            track.in_view = max(0.0, 1 - replace(move, motion=spell.motion).renewed / SPAN)
            if spell.misses >= MISSES and (track.reported is None or look.clock_s - track.seen_s > GONE_S):
                track.in_view = 0.0
        # One that has ended is given out once more, for the scout to judge.
        ended = [
            it.track for it in self._spells.values() if not it.track.in_view and it.track.reported is None
        ]
        self._spells = {class_id: it for class_id, it in self._spells.items() if it.track.in_view}
        for class_id, sighting in seen.items():
            spell = self._spells.setdefault(class_id, _Spell(Track(sighting.xyxy, look.clock_s), STILL))
            spell.track.seen_s = look.clock_s
        self.tracks = ended + [spell.track for spell in self._spells.values()]
        return [(spell.track, seen.get(class_id)) for class_id, spell in self._spells.items()]
