"""Alerts and pictures until the broker has them, whatever the disk does.

While the disk refuses writes, a second store in memory takes over. It has an epoch of its own, so that a
`seq` that never reached the disk is not given out twice. Its rows move to the disk when that works again.
"""

import os
import sqlite3
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

from calibration.errors import LeafscoutError
from edge.mqtt import folder
from edge.mqtt.messages import Alert, AlertDraft, DeliveryStatus, Dropped
from edge.mqtt.problems import Problems
from edge.mqtt.settings import OutboxSettings
from edge.mqtt.store import KINDS, MIB, Kind, Row, Store, is_damage, salvage

FILE_NAME = "outbox.db"
MAX_PICTURE_BYTES = 4 * MIB
MEMORY_BYTES = 16 * MIB
RETRY_S = 5.0

T = TypeVar("T")


class Outbox:
    """Thread-safe. Once it is open, trouble with the disk raises only from `span` and `kept`."""

    def __init__(self, state_dir: Path, settings: OutboxSettings, device_id: str, problems: Problems) -> None:
        self._path = state_dir / FILE_NAME
        self._max_bytes = settings.max_mb * MIB
        self._device_id = device_id
        self._problems = problems
        self._lock = threading.RLock()
        self._claim: int | None = None
        self._disk: Store | None = None
        self._memory = Store(":memory:", MEMORY_BYTES, device_id)
        self._n = 0
        self._retry_s: float | None = None
        """Set while the disk is failing: when to try it again."""
        self._unrecorded: dict[Kind, set[tuple[int, str]]] = {kind: set() for kind in KINDS}
        """Sent, though the disk could not be told."""
        self._dropped: Counter[str] = Counter()
        """Drops that neither store has counted."""
        self._closed = False
        self.lost = 0
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def add(self, drafts: Sequence[AlertDraft]) -> list[Alert]:
        """Number them and keep them, with one flush for all."""
        ids = [uuid.uuid4().hex for _ in drafts]

        def write(store: Store) -> list[Alert]:
            common = {"epoch": store.epoch, "device": self._device_id}
            alerts = [
                Alert.model_validate({**dict(draft), **common, "id": alert_id, "seq": seq})
                for seq, (alert_id, draft) in enumerate(zip(ids, drafts, strict=True), store.last_seq + 1)
            ]
            store.add(("alerts", self._row(alert, alert.model_dump_json().encode())) for alert in alerts)
            return alerts

        return self._keep(write)

    def attach(self, alert: Alert, jpeg: bytes) -> None:
        if len(jpeg) > (limit := min(MAX_PICTURE_BYTES, self._max_bytes // 8)):
            with self._lock:
                self._problems.report("drop", f"a picture was over {limit} bytes, and was dropped")
                self._dropped["pictures"] += 1
            return

        def write(store: Store) -> None:
            if store is self._disk and self._is_nearly_full():
                store.recycle_picture()
                store = self._memory
            store.add([("pictures", self._row(alert, jpeg))])

        self._keep(write)

    def _keep(self, write: Callable[[Store], T]) -> T:
        """Write to the disk, or else to memory, and report what had to make room."""
        with self._lock:
            if self._closed:
                raise RuntimeError("the outbox is closed")
            self._recover()
            lost = self._lost()
            try:
                for _ in range(2):  # The first try may find the store damaged, and get a new one.
                    if self._disk and self._retry_s is None:
                        with self._guard():
                            return write(self._disk)
                return write(self._memory)
            finally:
                if self._lost() > lost:
                    self._problems.report(
                        "drop",
                        "the outbox is full, and drops the oldest unsent pictures, then alerts: "
                        "reach the broker, or give it room (max_mb in [outbox], and free disk space)",
                    )

    def _row(self, alert: Alert, body: bytes) -> Row:
        return Row(self._next_n(), alert.id, alert.epoch, alert.seq, body)

    def _next_n(self) -> int:
        self._n += 1
        return self._n

    def _is_nearly_full(self) -> bool:
        if not folder.is_nearly_full(self._path):
            self._problems.clear("space")
            return False
        self._problems.report(
            "space", f"the disk of {self._path} is nearly full, so pictures wait in memory: free some space"
        )
        return True

    def waiting(self, kind: Kind, after: int, limit: int) -> list[Row]:
        """The oldest unsent rows whose `n` is over `after`."""
        with self._lock:
            rows: list[Row] = []
            with self._guard():
                start = after
                while self._disk and (found := self._disk.waiting(kind, start, limit - len(rows))):
                    rows += [row for row in found if (row.n, row.id) not in self._unrecorded[kind]]
                    start = found[-1].n
            if self._memory.counts[kind, False]:
                rows += self._memory.waiting(kind, after, limit)
            return sorted(rows)[:limit]

    def span(self, epoch: str, first: int, last: int, count: int) -> int:
        """Where to end a replay, so that it holds at most `count` alerts and none that is yet to be made."""
        with self._reading() as stores:
            last = min([last, *(store.last_seq for store in stores if store.epoch == epoch)])
            starts = filter(None, (store.first_kept(epoch, first) for store in stores))
            return min([last, *(start + count - 1 for start in starts)])

    def kept(self, kind: Kind, epoch: str, first: int, last: int) -> list[tuple[Row, bool]]:
        """The rows in a range of `seq`, in order, each with whether it was sent."""
        with self._reading() as stores:
            found = [entry for store in stores for entry in store.kept(kind, epoch, first, last)]
        return sorted(found, key=lambda entry: entry[0].seq)

    @contextmanager
    def _reading(self) -> Iterator[list[Store]]:
        """Raises if the disk cannot be read, since its alerts must not be taken to be gone."""
        with self._lock:
            if self._disk:
                with self._guard():
                    yield self._stores()
                    return
            raise LeafscoutError(f"cannot read {self._path}: check the disk")

    def mark_sent(self, kind: Kind, rows: list[Row]) -> None:
        with self._lock:
            keys = {(row.n, row.id) for row in rows}
            if self._memory.counts[kind, False]:
                keys -= self._memory.mark_sent(kind, keys)
            if self._disk:
                self._unrecorded[kind] |= keys
                if self._retry_s is None:
                    with self._guard():
                        self._record_sent(self._disk)
            if not any(map(self.backlog, KINDS)):
                self._problems.clear("drop", "damage")

    def _record_sent(self, disk: Store) -> None:
        for kind, keys in self._unrecorded.items():
            if keys:
                disk.mark_sent(kind, keys)
                keys.clear()

    def tidy(self) -> None:
        """For quiet moments: do now what would otherwise delay an alert."""
        with self._lock:
            self._recover()
            if self._disk and self._retry_s is None:
                with self._guard():
                    self._disk.checkpoint()
            if not any(map(self.backlog, KINDS)):  # A picture may be dropped after its alert was sent.
                self._problems.clear("drop")

    def backlog(self, kind: Kind) -> int:
        with self._lock:
            held = sum(store.counts[kind, False] for store in self._stores())
            return max(0, held - len(self._unrecorded[kind]))

    def _stores(self) -> list[Store]:
        return [store for store in (self._disk, self._memory) if store]

    def _all_dropped(self) -> Counter[str]:
        return sum((store.dropped for store in self._stores()), self._dropped)

    def _lost(self) -> int:
        dropped = self._all_dropped()
        return dropped["alerts"] + dropped["pictures"]

    def health(self) -> DeliveryStatus:
        """The outbox's share of the status."""
        with self._lock:
            durable = self._retry_s is None
            store = self._disk if self._disk and durable else self._memory
            return DeliveryStatus(
                epoch=store.epoch,
                last_seq=store.last_seq,
                backlog=self.backlog("alerts"),
                picture_backlog=self.backlog("pictures"),
                dropped=Dropped.model_validate(self._all_dropped()),
                durable=durable,
                disk_bytes=folder.size(self._path),
            )

    def close(self) -> None:
        with self._lock:
            if self._disk:
                with suppress(sqlite3.Error):
                    self._move_to_disk(self._disk)
                self._disk.close()
            self.lost = self._memory.counts["alerts", False]
            if self.lost and not self._closed:
                self._problems.report("lost", f"{self.lost} alerts reached neither the disk nor the broker")
            if self._claim is not None:
                os.close(self._claim)
            self._disk, self._claim, self._closed = None, None, True

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Turn trouble with the disk into a problem in the status."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._retry_s = time.monotonic() + RETRY_S
            if isinstance(error, sqlite3.Error) and is_damage(error):
                with suppress(sqlite3.Error, OSError):
                    self._replace_damaged(error)
                    return
            self._problems.report(
                "disk",
                f"cannot write {self._path} ({error}), so alerts wait in memory and a restart loses them: "
                "free some space, or check the disk",
            )

    def _open(self) -> None:
        with self._guard():
            if self._claim is None:
                self._claim = folder.claim(self._path)
            self._disk = Store(self._path, self._max_bytes, self._device_id)
            self._n = max(self._n, self._disk.last_n)
            self._disk.shrink()

    def _recover(self) -> None:
        if self._closed or self._retry_s is None or time.monotonic() < self._retry_s:
            return
        self._retry_s = None
        try:
            if not self._disk:
                self._open()
        except LeafscoutError as error:
            self._retry_s = time.monotonic() + RETRY_S
            self._problems.report("disk", str(error))
        if self._disk and self._retry_s is None:
            with self._guard():
                self._move_to_disk(self._disk)
                self._problems.clear("disk")

    def _move_to_disk(self, disk: Store) -> None:
        self._record_sent(disk)
        disk.count_dropped(self._dropped + self._memory.dropped)
        self._dropped.clear()
        self._memory.dropped.clear()
        for kind in KINDS:
            # Numbered anew: a disk that was away from the start may hold the same numbers.
            rows = self._memory.waiting(kind, 0, MEMORY_BYTES)
            disk.add((kind, row._replace(n=self._next_n())) for row in rows)
            self._memory.remove_waiting(kind)

    def _replace_damaged(self, error: sqlite3.Error) -> None:
        """Set the file aside, start a new epoch, and take over what can be read."""
        held: Counter[str] = Counter()
        if self._disk:
            held.update({kind: self._disk.counts[kind, False] for kind in KINDS})
            self._dropped += self._disk.dropped
            self._disk.close()
            self._disk = None
        aside = folder.set_aside(self._path)
        disk = self._disk = Store(self._path, self._max_bytes, self._device_id)
        try:
            for batch in _batches(salvage(aside)):
                self._n = max(self._n, *(row.n for _, row in batch))
                disk.add(batch)
        finally:
            self._dropped += held - Counter({kind: disk.counts[kind, False] for kind in KINDS})
            self._problems.report(
                "damage",
                f"the outbox was damaged ({error}), and is kept as {aside}; "
                f"{disk.counts['alerts', False]} unsent alerts were salvaged: check the disk",
            )
        self._move_to_disk(disk)
        self._retry_s = None
        self._problems.clear("disk")


def _batches(rows: Iterable[tuple[Kind, Row]]) -> Iterator[list[tuple[Kind, Row]]]:
    rest = iter(rows)
    while batch := list(islice(rest, 100)):
        yield batch
