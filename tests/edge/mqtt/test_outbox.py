import json
import os
import random
import resource
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.chaos import draft
from calibration.errors import LeafscoutError
from edge.mqtt import folder, outbox
from edge.mqtt.outbox import Outbox
from edge.mqtt.problems import Problems
from edge.mqtt.settings import OutboxSettings
from edge.mqtt.store import MIB, Row, Store
from tests.edge.mqtt.keeping import put


def opened(path, problems=None, max_mb=64):
    return closing(Outbox(path, OutboxSettings(max_mb=max_mb), "rover", problems or Problems()))


def waiting(box, kind="alerts"):
    return box.waiting(kind, 0, 10**6)


def ids(items):
    return [item.id for item in items]


@contextmanager
def files_limited_to(size):
    """The kernel then refuses to write beyond it, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@given(st.lists(st.sampled_from(["add", "add three", "send oldest", "send newest", "reopen"]), max_size=15))
def test_any_history_keeps_order_and_numbering(steps):
    with tempfile.TemporaryDirectory() as name:
        box, made, unsent = opened(Path(name)).thing, [], []
        for step in steps:
            if step.startswith("add"):
                added = box.add([draft()] * (1 if step == "add" else 3))
                made += added
                unsent += added
            elif step == "reopen":
                box.close()
                box = opened(Path(name)).thing
            elif unsent:
                which = 0 if step == "send oldest" else -1
                box.mark_sent("alerts", [waiting(box)[which]] * 2)
                unsent.pop(which)
            assert [row.body.decode() for row in waiting(box)] == [a.model_dump_json() for a in unsent]
            assert box.health().backlog == len(unsent)
        assert [(a.epoch, a.seq) for a in made] == [(box.health().epoch, n + 1) for n in range(len(made))]
        box.close()
        with closing(sqlite3.connect(Path(name, "outbox.db"))) as db:
            assert [row[0] for row in db.execute("SELECT id FROM alerts ORDER BY n")] == ids(made)


def test_alerts_that_the_disk_takes_only_part_of_all_wait_in_memory(tmp_path):
    with opened(tmp_path) as box, files_limited_to((tmp_path / "outbox.db-wal").stat().st_size + 50_000):
        made = box.add([draft(frame) for frame in range(500)])
        assert not box.health().durable
        assert ids(waiting(box)) == ids(made)
    with opened(tmp_path) as box:
        assert ids(waiting(box)) == ids(made)
    assert [(alert.frame, alert.seq) for alert in made] == [(n, n + 1) for n in range(500)]


def test_a_renamed_device_starts_an_epoch_and_still_sends_what_waited(tmp_path):
    with opened(tmp_path) as box:
        old = put(box, draft())
    with closing(Outbox(tmp_path, OutboxSettings(), "clone", Problems())) as box:
        new = put(box, draft())
        assert ids(waiting(box)) == [old.id, new.id]
    assert (new.device, new.seq, new.epoch != old.epoch) == ("clone", 1, True)


def test_threads_share_one_numbering(tmp_path):
    with opened(tmp_path) as box, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda frame: put(box, draft(frame)), range(100)))
        assert [json.loads(row.body)["seq"] for row in waiting(box)] == list(range(1, 101))


def test_the_cap_takes_pictures_then_sent_alerts_then_the_oldest_and_counts_each(tmp_path):
    problems, order = Problems(), []
    with opened(tmp_path, problems, max_mb=1) as box:
        for number in range(40):
            put(box, draft(), bytes(10_000))
            if number == 19:
                for kind in ("alerts", "pictures"):
                    box.mark_sent(kind, waiting(box, kind))
        for _ in range(600):
            last = put(box, draft(label="x" * 1500))
            health = box.health()
            assert health.disk_bytes <= MIB
            order += [name for name, count in health.dropped if count and name not in order]
        assert order == ["sent_pictures", "pictures", "sent_alerts", "alerts"]
        dropped = health.dropped
        assert (dropped.sent_pictures, dropped.pictures, dropped.sent_alerts) == (20, 20, 20)
        assert [row.seq for row in waiting(box)] == list(range(21 + dropped.alerts, last.seq + 1))
        assert "max_mb" in problems.current
    with opened(tmp_path, max_mb=1) as box:
        assert box.health().dropped == dropped


def test_old_sent_alerts_do_not_crowd_out_new_pictures(tmp_path):
    with closing(Store(tmp_path / "outbox.db", MIB, "rover")) as store:
        store.add(("alerts", Row(n, f"{n:032}", store.epoch, n, bytes(330))) for n in range(1, 2500))
        assert store.dropped["alerts"]
        store.mark_sent("alerts", [(row.n, row.id) for row in waiting(store)])
    with opened(tmp_path, max_mb=1) as box:
        made = [put(box, draft(), bytes(30_000)) for _ in range(5)]
        assert ids(waiting(box, "pictures")) == ids(made)


def test_a_lowered_cap_gives_the_space_back(tmp_path):
    with opened(tmp_path) as box:
        made = [put(box, draft(), bytes(100_000)) for _ in range(50)]
    with opened(tmp_path, max_mb=1) as box:
        assert box.health().disk_bytes <= MIB
        assert ids(waiting(box)) == ids(made)


def test_a_huge_picture_is_counted_and_its_alert_kept(tmp_path):
    with opened(tmp_path) as box:
        put(box, draft(), bytes(4 * MIB + 1))
    with opened(tmp_path) as box:
        health = box.health()
        assert (health.backlog, health.picture_backlog, health.dropped.pictures) == (1, 0, 1)


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_full_disk_loses_nothing_and_reuses_no_number(tmp_path, monkeypatch, from_the_start):
    monkeypatch.setattr(outbox, "RETRY_S", 0)
    problems = Problems()
    with opened(tmp_path) as box:
        made = [put(box, draft(), b"jpeg") for _ in range(3)]
    box = None if from_the_start else opened(tmp_path, problems).thing
    with files_limited_to(0):
        box = box or opened(tmp_path, problems).thing
        made += [put(box, draft(), b"jpeg") for _ in range(3)]
        health, problem, held = box.health(), problems.current, waiting(box)
        box.mark_sent("alerts", [held[0], held[-1]])
        left = waiting(box)
    assert not health.durable
    assert "free some space" in problem
    assert ids(held)[-3:] == ids(made[3:])
    assert left == held[1:-1]
    made.append(put(box, draft(), b"jpeg"))
    assert box.health().durable
    assert problems.current is None
    box.close()
    assert [alert.seq for alert in made] == [1, 2, 3, 1, 2, 3, 4]
    assert made[0].epoch == made[-1].epoch != made[3].epoch
    with opened(tmp_path) as box:
        assert ids(waiting(box)) == [id_ for id_ in ids(made) if id_ not in (held[0].id, held[-1].id)]
        assert ids(waiting(box, "pictures")) == ids(made)


def test_the_last_of_the_disk_is_left_to_alerts(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "RESERVE_BYTES", 1 << 60)
    problems = Problems()
    with opened(tmp_path, problems) as box:
        made = [put(box, draft(), bytes(200_000)) for _ in range(10)]
        assert box.health().durable
        assert box.health().disk_bytes < MIB
        assert ids(waiting(box, "pictures")) == ids(made)
        assert "nearly full" in problems.current


def scramble(content, start, length):
    return content[:start] + random.Random(0).randbytes(length) + content[start + length :]


DAMAGE = {
    "header": (lambda file, middle: scramble(file, 0, 4096), 0),
    "cut short": (lambda file, middle: file[: middle // 4096 * 4096], 50),
    "one page": (lambda file, middle: scramble(file, middle // 4096 * 4096, 4096), 185),
    "one byte": (lambda file, middle: scramble(file, middle, 1), 199),
}


@pytest.mark.parametrize(("spoil", "at_least"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_store_is_kept_aside_and_salvaged(tmp_path, spoil, at_least):
    with opened(tmp_path) as box:
        made = [put(box, draft(frame)) for frame in range(200)]
    content = (tmp_path / "outbox.db").read_bytes()
    spoilt = spoil(content, content.rindex(b'"frame":120,'))
    (tmp_path / "outbox.db").write_bytes(spoilt)
    problems = Problems()
    with opened(tmp_path, problems) as box:
        waiting(box)
        fresh = put(box, draft())
        bodies = [row.body.decode() for row in waiting(box)]
        assert box.health().durable
    assert (fresh.seq, fresh.epoch != made[0].epoch) == (1, True)
    assert bodies == [a.model_dump_json() for a in [*made, fresh] if a.model_dump_json() in bodies]
    assert at_least < len(bodies) < 201
    assert "outbox-damaged-000001.db" in problems.current
    assert (tmp_path / "outbox-damaged-000001.db").read_bytes() == spoilt


def test_only_the_latest_damaged_files_are_kept(tmp_path):
    for _ in range(5):
        (tmp_path / "outbox.db").write_text("not a database" * 100)
        with opened(tmp_path):
            pass
    assert sorted(path.stem[-1] for path in tmp_path.glob("outbox-damaged-*.db")) == ["3", "4", "5"]


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "outbox.db")) as db:
        db.execute("PRAGMA user_version = 2")
    before = (tmp_path / "outbox.db").read_bytes()
    with pytest.raises(LeafscoutError, match="has format 2"):
        opened(tmp_path)
    assert (tmp_path / "outbox.db").read_bytes() == before


def test_one_state_folder_has_one_owner(tmp_path):
    with opened(tmp_path), pytest.raises(LeafscoutError, match="another Leafscout"):
        opened(tmp_path)
    with opened(tmp_path) as box:
        assert box.health().durable


def test_a_state_folder_that_cannot_work_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(LeafscoutError, match="--state-dir"):
        opened(tmp_path / "file" / "state")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write anywhere.
    with pytest.raises(LeafscoutError, match="may not write"):
        opened(tmp_path)
