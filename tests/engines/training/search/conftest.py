import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

from tests.conftest import needs
from tests.edge.broker import free_port
from tests.engines.training.conftest import COLOURS, photo

PASSWORD = "s3cr@t/%pass"
# Debian keeps the server's programs off the PATH.
os.environ["PATH"] += "".join(f":{folder}" for folder in Path("/usr/lib/postgresql").glob("*/bin"))


@pytest.fixture(scope="session")
def postgresql_server():
    """A server on loopback that asks for a password. Yields its port."""
    needs("initdb", "pg_ctl")
    user = "nobody" if os.getuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "password").write_text(PASSWORD)
        if user:
            for path in (folder, folder / "password"):
                shutil.chown(path, user)

        def run(*command):
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        run("initdb", "-D", "data", "-U", "scout", "-A", "scram-sha-256", "--pwfile=password", "-N", "-EUTF8")
        port = free_port()
        run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            yield port
        finally:
            run("pg_ctl", "stop", "-D", "data", "-m", "immediate")


@pytest.fixture
def postgresql(postgresql_server):
    """The URL of an empty database."""
    server, name = f"postgresql://scout:{quote(PASSWORD, '')}@127.0.0.1:{postgresql_server}", uuid.uuid4().hex
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f'CREATE DATABASE "{name}"')
    return f"{server}/{name}"


@pytest.fixture
def folders(tmp_path):
    """Class folders, one of them with markup for a name."""
    names = dict(zip(("<b>green & $x$", "jaune pâle"), COLOURS.values(), strict=True))
    for start, split, count in ((0, "train", 8), (100, "val", 4), (200, "test", 6)):
        for number in range(start, start + count):
            name = list(names)[number % 2]
            photo(tmp_path / "leaves" / split / name / f"{number}.jpg", number, names[name])
    return tmp_path / "leaves"
