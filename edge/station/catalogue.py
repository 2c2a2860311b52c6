"""Reading the store: the alerts that pass a filter, their photos and marks, and the covered ground."""

import json
import re
import sqlite3
import threading
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from calibration.errors import LeafscoutError
from edge.mqtt.messages import iso_time
from edge.station.columns import Columns, Names
from edge.station.store import to_ms

Mark = Literal["right", "wrong"]
_MARKS = {"unmarked": 0, "right": 1, "wrong": 2}
_CHUNK = 500
_OPTIONAL = {"severity": None, "second_opinion": None}
"""A stored alert may lack these."""


class Filter(BaseModel):
    """Which alerts. A time with no zone is local."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    label: str | None = None
    device: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    mark: Literal["right", "wrong", "unmarked"] | None = None

    @field_validator("since", "until", mode="before")
    @classmethod
    def _is_no_number(cls, given: Any) -> Any:
        # Pydantic would take 20270531 for seconds since 1970.
        if isinstance(given, str) and re.fullmatch(r"[+-]?[\d.]+", given.strip()):
            raise ValueError("a date needs its year, month and day, with hyphens")
        return given

    @field_validator("since", "until")
    @classmethod
    def _has_a_zone(cls, moment: datetime | None) -> datetime | None:
        if moment and not 1970 <= moment.year < 9999:
            raise ValueError("the year must be from 1970 to 9998")
        return moment and moment.astimezone()


class Verdict(BaseModel):
    """What a person says of an alert."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    mark: Mark | None
    correction: str | None = Field(None, min_length=1, max_length=200)
    """With `wrong`: the disease that it really is. None if nothing is there."""


class Places(NamedTuple):
    n: np.ndarray
    lat: np.ndarray
    lon: np.ndarray
    label: np.ndarray
    """Indexes into `names`."""
    names: list[str]


class Ground(NamedTuple):
    """Track points in order of arrival. Each has a latitude and longitude, and four such corners."""

    leg: np.ndarray
    place: np.ndarray
    corners: np.ndarray
    """The place itself, where the frame's footprint is not known."""


def iso(at_ms: int) -> str:
    return iso_time(datetime.fromtimestamp(at_ms / 1000, timezone.utc))


class Catalogue:
    """Any thread may use it. It catches up with the store at each question."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._lock = threading.RLock()
        self._labels, self._devices, self._legs = Names(), Names(), Names()
        self._alerts = Columns(n="i8", at_ms="i8", device="i4", label="i4", lat="f8", lon="f8", mark="i1")
        self._track = Columns(n="i8", at_ms="i8", device="i4", leg="i4", place="(2,)f8", corners="(4,2)f8")
        self._markings = 0
        marks = db.execute("SELECT n, mark FROM marks").fetchall()
        self._catch_up()
        for n, mark in marks:
            self._alerts["mark"][self._row(n)] = _MARKS[mark]

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _catch_up(self) -> None:
        query = "SELECT n, at_ms, device, label, lat, lon FROM alerts WHERE n > ? ORDER BY n"
        cursor = self._db.execute(query, (self._alerts.last_n,))
        while rows := cursor.fetchmany(_CHUNK):
            columns = (column[0] for column in cursor.description)
            new: dict[str, Any] = dict(zip(columns, zip(*rows, strict=True), strict=True))
            new["device"] = [self._devices[name] for name in new["device"]]
            new["label"] = [self._labels[name] for name in new["label"]]
            self._alerts.extend(new)
        query = "SELECT n, at_ms, device, leg, lat, lon, footprint FROM track WHERE n > ? ORDER BY n"
        cursor = self._db.execute(query, (self._track.last_n,))
        while rows := cursor.fetchmany(_CHUNK):
            n, at_ms, devices, legs, lats, lons, footprints = zip(*rows, strict=True)
            places = list(zip(lats, lons, strict=True))
            self._track.extend(
                {
                    "n": n,
                    "at_ms": at_ms,
                    "device": [self._devices[name] for name in devices],
                    "leg": [self._legs[f"{name}/{leg}"] for name, leg in zip(devices, legs, strict=True)],
                    "place": places,
                    "corners": list(map(_four_corners, footprints, places)),
                }
            )

    def _row(self, n: int) -> int:
        row = int(np.searchsorted(self._alerts["n"], n)) if 0 < n <= self._alerts.last_n else None
        if row is None or self._alerts["n"][row] != n:
            raise LeafscoutError(f"there is no alert {n}")
        return row

    def _mask(self, table: Columns, wanted: Filter) -> np.ndarray:
        self._catch_up()
        mask = np.ones(len(table), bool)
        if wanted.device is not None:
            mask &= table["device"] == self._devices.get(wanted.device, -1)
        if wanted.since:
            mask &= table["at_ms"] >= to_ms(wanted.since)
        if wanted.until:
            mask &= table["at_ms"] < to_ms(wanted.until)
        if table is self._alerts and wanted.label is not None:
            mask &= table["label"] == self._labels.get(wanted.label, -1)
        if table is self._alerts and wanted.mark:
            mask &= table["mark"] == _MARKS[wanted.mark]
        return mask

    def find(self, wanted: Filter, limit: int | None = None, before: int | None = None) -> np.ndarray:
        """The numbers of the alerts, newest first. `before` is the last number of the previous page."""
        with self._lock:
            mask = self._mask(self._alerts, wanted)
            numbers, times = self._alerts["n"], self._alerts["at_ms"]
            if before is not None:
                edge = times[self._row(before)]
                mask &= (times < edge) | ((times == edge) & (numbers < before))
        if limit is not None and np.count_nonzero(mask) > limit:
            mask &= times >= np.partition(times[mask], -limit)[-limit]
        return numbers[mask][np.argsort(times[mask], kind="stable")[::-1][:limit]]

    def read(self, numbers: np.ndarray | list[int]) -> Iterator[dict[str, Any]]:
        """Each alert's payload, with what the station adds."""
        for start in range(0, len(numbers), _CHUNK):
            chunk = list(map(int, numbers[start : start + _CHUNK]))
            rows = self._fetch(
                "SELECT n, body, at_ms, mark, correction, "
                "EXISTS (SELECT 1 FROM photos WHERE photos.device = alerts.device AND photos.id = alerts.id) "
                "FROM alerts JOIN bodies USING (n) LEFT JOIN marks USING (n) "
                f"WHERE n IN ({','.join('?' * len(chunk))})",
                *chunk,
            )
            found = {row[0]: row for row in rows}
            for n, body, at_ms, mark, correction, has_photo in (found[n] for n in chunk if n in found):
                photo = f"/api/alerts/{n}/photo" if has_photo else None
                added = {"n": n, "at": iso(at_ms), "mark": mark, "correction": correction, "photo": photo}
                yield _OPTIONAL | json.loads(body) | added

    def photo(self, n: int) -> bytes | None:
        found = self._fetch("SELECT jpeg FROM alerts JOIN photos USING (device, id) WHERE n = ?", n)
        return found[0][0] if found else None

    def mark(self, n: int, verdict: Verdict) -> None:
        with self._lock:
            self._catch_up()
            row = self._row(n)
            with self._db:
                self._db.execute("DELETE FROM marks WHERE n = ?", (n,))
                if verdict.mark:
                    correction = verdict.correction if verdict.mark == "wrong" else None
                    self._db.execute("INSERT INTO marks VALUES (?, ?, ?)", (n, verdict.mark, correction))
            self._alerts["mark"][row] = _MARKS[verdict.mark or "unmarked"]
            self._markings += 1

    def tally(self, wanted: Filter) -> dict[str, Any]:
        """How many alerts pass the filter: in all, and by label, device and mark."""
        with self._lock:
            mask = self._mask(self._alerts, wanted)
            rows = slice(None) if mask.all() else mask

            def by(column: str, names: dict[str, int]) -> dict[str, int]:
                counts = np.bincount(self._alerts[column][rows], minlength=len(names))
                return dict(zip(names, counts.tolist(), strict=True))

            return {
                "total": int(np.count_nonzero(mask)),
                "labels": by("label", self._labels),
                "devices": by("device", self._devices),
                "marks": by("mark", _MARKS),
            }

    def version(self) -> str:
        """Changes whenever an answer might."""
        ends = ", ".join(f"(SELECT max(rowid) FROM {table})" for table in ("alerts", "photos", "track"))
        return "-".join(map(str, (*self._fetch(f"SELECT {ends}")[0], self._markings)))

    def missing(self) -> dict[str, dict[str, int]]:
        """For each device, the alerts that have not come, and those that it no longer has."""
        query = "SELECT device, total((last - first + 1) * NOT gone), total((last - first + 1) * gone)"
        rows = self._fetch(f"{query} FROM gaps GROUP BY device")
        return {device: {"missing": int(missing), "gone": int(gone)} for device, missing, gone in rows}

    def places(self, wanted: Filter) -> Places:
        """Where the findings are. Those marked wrong are left out, unless they are what is asked for."""
        with self._lock:
            mask = self._mask(self._alerts, wanted) & ~np.isnan(self._alerts["lat"])
            if wanted.mark is None:
                mask &= self._alerts["mark"] != _MARKS["wrong"]
            rows = slice(None) if mask.all() else mask
            n, lat, lon, label = (self._alerts[column][rows] for column in ("n", "lat", "lon", "label"))
            return Places(n, lat, lon, label, list(self._labels))

    def ground(self, wanted: Filter) -> Ground:
        with self._lock:
            mask = self._mask(self._track, wanted)
            rows = slice(None) if mask.all() else mask
            return Ground(*(self._track[column][rows] for column in Ground._fields))

    def _fetch(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()


def _four_corners(footprint: bytes, place: tuple[float, float]) -> Any:
    corners = np.frombuffer(footprint, "<f8").reshape(-1, 2)
    return corners if len(corners) == 4 and (np.abs(corners) <= 180).all() else [place] * 4
