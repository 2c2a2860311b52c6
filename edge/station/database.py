"""The station's SQLite format."""

import os
import sqlite3
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, ValidationError, ValidatorFunctionWrapHandler, field_validator

from calibration.errors import LeafscoutError
from edge.mqtt.messages import Alert, Text

FILE_NAME = "station.db"
FORMAT_VERSION = 1

# `alerts` is kept narrow, apart from `bodies`, because all of it is read at the start.
_SCHEMA = f"""
BEGIN;
CREATE TABLE alerts (
    n INTEGER PRIMARY KEY, device TEXT NOT NULL, id TEXT NOT NULL, at_ms INTEGER NOT NULL,
    label TEXT NOT NULL, lat REAL, lon REAL, UNIQUE (device, id));
CREATE TABLE bodies (n INTEGER PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE marks (n INTEGER PRIMARY KEY, mark TEXT NOT NULL, correction TEXT);
CREATE TABLE photos (device TEXT NOT NULL, id TEXT NOT NULL, jpeg BLOB NOT NULL, UNIQUE (device, id));
CREATE TABLE awaited_photos (
    device TEXT, id TEXT, epoch TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (device, id)) WITHOUT ROWID;
CREATE TABLE epochs (
    device TEXT, epoch TEXT, last_seq INTEGER NOT NULL, PRIMARY KEY (device, epoch)) WITHOUT ROWID;
CREATE TABLE gaps (
    device TEXT, epoch TEXT, first INTEGER, last INTEGER NOT NULL, gone INTEGER NOT NULL,
    PRIMARY KEY (device, epoch, first)) WITHOUT ROWID;
CREATE TABLE track (
    n INTEGER PRIMARY KEY, device TEXT NOT NULL, leg TEXT NOT NULL, at_ms INTEGER NOT NULL,
    lat REAL NOT NULL, lon REAL NOT NULL, footprint BLOB NOT NULL, stamp TEXT NOT NULL,
    UNIQUE (device, leg, stamp));
CREATE TABLE statuses (device TEXT PRIMARY KEY, at_ms INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE facts (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
INSERT INTO facts VALUES ('name', lower(hex(randomblob(6))));
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class StoredAlert(Alert):
    """An alert from any publisher. It may leave out what the station can do without, and add fields."""

    model_config = ConfigDict(extra="allow")

    source: Text = ""
    clock_trusted: bool = True

    @field_validator("severity", "second_opinion", mode="wrap")
    @classmethod
    def _costs_no_alert(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Another publisher may mean something else by these names, such as `"severity": "high"`."""
        try:
            return validate(given)
        except ValidationError:
            return None


def open_database(path: Path) -> sqlite3.Connection:
    """For writing. Makes the store if there is none."""
    try:
        db = sqlite3.connect(path, timeout=30, check_same_thread=False)
        if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            db.executescript(_SCHEMA)
        _check_version(db, path, FORMAT_VERSION)
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -32000;")
    except sqlite3.Error as error:
        raise unreadable(path, error) from None
    return db


def open_read_only(path: Path, version: int = FORMAT_VERSION) -> sqlite3.Connection:
    """Safe beside a running station or daemon, and on a card that is mounted read-only."""
    # SQLite cannot read a WAL store without making files beside it, unless told that nothing changes.
    frozen = not os.access(path.parent, os.W_OK) and not path.with_name(f"{path.name}-wal").exists()
    try:
        db = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable={frozen:d}", uri=True)
        _check_version(db, path, version)
    except sqlite3.Error as error:
        raise unreadable(path, error) from None
    return db


def unreadable(path: Path, error: sqlite3.Error) -> LeafscoutError:
    return LeafscoutError(
        f"cannot use {path} ({error}): check the disk and the file's owner. If it is damaged, move it away"
    )


def _check_version(db: sqlite3.Connection, path: Path, version: int) -> None:
    if (found := db.execute("PRAGMA user_version").fetchone()[0]) != version:
        db.close()
        raise LeafscoutError(
            f"{path} has format {found}, and this Leafscout reads format {version}: "
            "upgrade Leafscout, or move the file away"
        )
