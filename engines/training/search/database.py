"""The database that workers share, and locks in it that go with their process, however that ends."""

import fcntl
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import sqlalchemy
from optuna.exceptions import StorageInternalError
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from calibration.errors import LeafscoutError
from calibration.files import prepare_folder

EXAMPLE = "postgresql://USER@HOST/DATABASE"
# Both ends notice within a minute that the other has lost power, and only then are its locks freed.
_CLIENT_KEEPALIVE = {"keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3}


class Locks(Protocol):
    """Numbered locks within a named group."""

    def take(self, group: str, number: int, wait: bool) -> bool: ...
    def release(self, group: str, number: int) -> None: ...
    def confirm(self) -> None:
        """Raise if the locks may have been lost."""

    def close(self) -> None: ...


def _group_key(group: str) -> int:
    return zlib.crc32(group.encode(errors="replace")) >> 1


class FileLocks:
    """One byte of a file for each lock. Unlike flock's, these are not inherited by a forked data loader."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab")

    def take(self, group: str, number: int, wait: bool) -> bool:
        try:
            how = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
            fcntl.lockf(self._file, how, 1, _group_key(group) << 31 | number)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, group: str, number: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _group_key(group) << 31 | number)

    def confirm(self) -> None:
        pass

    def close(self) -> None:
        self._file.close()


class AdvisoryLocks:
    """PostgreSQL's session locks, on a connection of their own that never reconnects."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        engine = sqlalchemy.create_engine(
            url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool, **options
        )
        self._connection = engine.connect()
        for name, value in _CLIENT_KEEPALIVE.items():
            self._connection.exec_driver_sql(f"SET tcp_{name} = {value}")

    def _call(self, function: str, group: str, number: int) -> bool:
        query = sqlalchemy.text(f"SELECT {function}(CAST(:key AS integer), CAST(:number AS integer))")
        return self._connection.scalar(query, {"key": _group_key(group), "number": number}) is not False

    def take(self, group: str, number: int, wait: bool) -> bool:
        return self._call("pg_advisory_lock" if wait else "pg_try_advisory_lock", group, number)

    def release(self, group: str, number: int) -> None:
        if not self._connection.invalidated:
            self._call("pg_advisory_unlock", group, number)

    def confirm(self) -> None:
        self._connection.exec_driver_sql("SELECT 1")

    def close(self) -> None:
        self._connection.close()


class Database:
    """`url` and `str()` never hold the password, which travels in `options` alone."""

    def __init__(self, given: str | None, out: Path) -> None:
        self.options: dict[str, Any]
        url = _parse(given) if given else sqlalchemy.URL.create("sqlite", database=str(out / "study.db"))
        self.file = Path(url.database or "").expanduser().resolve() if url.drivername == "sqlite" else None
        if self.file:
            # A URL cannot hold every file name, so the driver is given the name directly.
            self.url, self._shown = "sqlite:///study.db", str(self.file)
            self.options = {"creator": self._open_file}
            return
        secrets = {key: url.query[key] for key in ("password", "sslpassword") if key in url.query}
        secrets |= {"password": url.password} if url.password else {}
        query = url.difference_update_query(list(secrets)).query
        bare = sqlalchemy.URL.create("postgresql", url.username, None, url.host, url.port, url.database)
        self._shown = str(bare)
        self.url = bare.set(drivername="postgresql+psycopg", query=query).render_as_string()
        self.options = {"connect_args": {"connect_timeout": 15, **_CLIENT_KEEPALIVE, **secrets}}

    def __str__(self) -> str:
        return self._shown

    def _open_file(self) -> sqlite3.Connection:
        return sqlite3.connect(str(self.file), timeout=120, check_same_thread=False)

    def locks(self) -> Locks:
        if self.file:
            prepare_folder(self.file.parent, "--storage")
            return FileLocks(self.file.with_name(f".{self.file.name}.lock"))
        try:
            return AdvisoryLocks(self.url, self.options)
        except ImportError:
            raise LeafscoutError("PostgreSQL needs psycopg: pip install 'leafscout[postgresql]'") from None

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, StorageInternalError) as error:
            inner = error.__cause__ if isinstance(error, StorageInternalError) else error
            cause = str(getattr(inner, "orig", None) or inner).strip().partition("\n")[0]
            raise LeafscoutError(
                f"Cannot use the database {self}: {cause}. Put that right, and run the same command again"
            ) from None


def _parse(given: str) -> sqlalchemy.URL:
    """No message quotes the text, since any part of a mistyped URL may be the password."""
    try:
        url = sqlalchemy.make_url(given.strip())
    except (ArgumentError, ValueError):
        raise LeafscoutError(f"--storage is not a URL such as {EXAMPLE} or sqlite:///FILE") from None
    kind = url.get_backend_name().lower()
    if kind == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(drivername="sqlite")
    if kind not in ("postgresql", "postgres"):
        raise LeafscoutError(f"--storage must be {EXAMPLE} or sqlite:///FILE")
    if given.count("@") > 1:
        raise LeafscoutError("--storage has more than one @. Write it as %40 in a name or a password")
    return url
