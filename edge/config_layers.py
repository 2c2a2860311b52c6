"""Merging the file, the environment and the flags, and saying where a mistake lies and how to mend it."""

import difflib
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from calibration.errors import LeafscoutError
from edge.section import Section
from edge.sources import is_file
from engines.runtime.bundle import SHIPPED

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

log = logging.getLogger(__name__)

PREFIX = "LEAFSCOUT_"
MAX_FILE_BYTES = 1 << 20
SHORTHANDS = ("source", "model", "broker")
_NAMED = ("cameras", "models")
_BUNDLES = (("models", "NAME", "bundle"), ("models", "NAME", "second_opinion"), ("second_opinion",))
_READ_ELSEWHERE = ("config", "cache_dir")
# What other programs call these. Each is also a key of another table, which would be the wrong advice.
_HABITS = {
    ("mqtt", "host"): 'write url = "mqtt://HOST:PORT"',
    ("mqtt", "port"): 'write url = "mqtt://HOST:PORT"',
    ("cameras", "NAME", "url"): "did you mean source?",
    ("cameras", "NAME", "model"): 'write models = ["NAME"]',
    ("models", "NAME", "model"): "did you mean bundle?",
}

Key = tuple[str, ...]
Setting = tuple[Key, Any, str]
"""A key, its value, and where that was given."""
S = TypeVar("S", bound=Section)


def load(schema: type[S], file: Path | None, flags: Mapping[str, Any], environ: Mapping[str, str]) -> S:
    if file is None and (named := environ.get(f"{PREFIX}CONFIG")):
        file = Path(named)
    merged = _Merged(schema)
    if file is not None:
        merged.add_file(file.expanduser())
    for key, value, origin in _from_environment(schema, environ):
        merged.add(merged.as_already_spelt(key), value, origin, Path())
    for key, value in _leaves({name: value for name, value in flags.items() if value is not None}):
        merged.add(key, value, f"--{key[0].replace('_', '-')}", Path())
    try:
        return schema.model_validate(merged.tree)
    except ValidationError as error:
        raise LeafscoutError("\n".join(dict.fromkeys(map(merged.explain, error.errors()[:20])))) from None


def all_keys(schema: type[Section], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every key and table with its type. `NAME` stands for the name of a camera or a model."""
    for name, field in schema.model_fields.items():
        key, kind = (*above, name), field.annotation
        yield key, kind
        if get_origin(kind) is dict:
            key, kind = (*key, "NAME"), get_args(kind)[1]
        if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section):
            yield from all_keys(kind, key)


def _general(key: Key) -> Key:
    return (key[0], "NAME", *key[2:]) if len(key) > 1 and key[0] in _NAMED else key


def _leaves(tree: Mapping[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*above, name))
        else:
            yield (*above, name), value


def _read(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise LeafscoutError(f"{file} is over the limit of 1 MiB for a configuration file")
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LeafscoutError(f"cannot read the configuration file {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LeafscoutError(f"{file} is not UTF-8 text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise LeafscoutError(
            f'{file} is not valid TOML: {error}. Write each key once, as key = "text" with straight quotes, '
            "and put text that holds a backslash in 'single quotes'"
        ) from None


def _from_environment(schema: type[Section], environ: Mapping[str, str]) -> Iterator[Setting]:
    known = [*schema.model_fields, *SHORTHANDS, *_READ_ELSEWHERE]
    for variable, text in sorted(environ.items()):
        key = tuple(variable.removeprefix(PREFIX).lower().split("__"))
        if not variable.startswith(PREFIX) or not text or key[0] in _READ_ELSEWHERE:
            continue
        if len(key) == 1 and key[0] not in known:
            spelt = known + ["__".join(key) for key, _ in all_keys(schema)]
            if near := difflib.get_close_matches(key[0], spelt, 1, 0.8):
                raise LeafscoutError(f"{variable} is not a setting: did you mean {PREFIX}{near[0].upper()}?")
            log.warning("%s is not a setting, and is ignored", variable)
            continue
        value: Any = text
        if text[0] in "[{" and key[-1] != "password":
            with suppress(ValueError):
                value = json.loads(text)
        yield key, value, variable


class _Merged:
    def __init__(self, schema: type[Section]) -> None:
        self.tree: dict[str, Any] = {}
        self._kinds = dict(all_keys(schema))
        self._origins: dict[Key, str] = {}

    def add_file(self, file: Path) -> None:
        given = _read(file)
        for short, long in (("source", "cameras"), ("model", "models"), ("broker", "mqtt")):
            table = given.get(long)
            if short in given and isinstance(table, dict) and (long != "mqtt" or "url" in table):
                raise LeafscoutError(f"{file}: {short} is set both at the top and under [{long}]: remove one")
        for key, value in _leaves(given):
            self.add(key, value, str(file), file.absolute().parent)

    def add(self, key: Key, value: Any, origin: str, folder: Path) -> None:
        """Set one value. A relative path in it starts from `folder`."""
        if key == ("broker",):
            key = ("mqtt", "url")
        elif key == ("source",):
            key = ("cameras", self._only("cameras", "camera"), "source")
        elif key == ("model",):
            key = ("models", self._only("models", "model"), "bundle")
            for camera in self._table("cameras").values():
                if isinstance(camera, dict):
                    camera.pop("models", None)
        if value == "" and self._is_path(key):  # As an unset shell variable gives. It would mean ".".
            raise LeafscoutError(f"{origin}: {'.'.join(key)} is empty: give a path, or leave it out")
        table = self.tree
        for name in key[:-1]:
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        table[key[-1]] = self._anchored(key, value, folder)
        self._origins[key] = origin

    def as_already_spelt(self, key: Key) -> Key:
        """A variable's name cannot show the case of a camera's name, nor a hyphen in it."""
        names = {name.lower().replace("-", "_"): name for name in self._table(key[0])}
        return (key[0], names.get(key[1], key[1]), *key[2:]) if len(key) > 1 else key

    def explain(self, fault: ErrorDetails) -> str:
        key = tuple(map(str, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if fault["type"] == "extra_forbidden":
            message = f"unknown key: {self._suggest(key)}"
        elif fault["type"] == "missing":
            message = "is missing: add it"
        elif fault["type"] in ("dict_type", "model_type") and key:
            named = key[0] in _NAMED and len(key) <= 2
            table = f"{key[0]}.NAME" if named else ".".join(key)
            message = f"should be a table: write [{table}] on a line, and its keys below"
        return ": ".join(filter(None, (self._origin(key), ".".join(key), message)))

    def _table(self, name: str) -> dict[str, Any]:
        table = self.tree.get(name)
        return table if isinstance(table, dict) else {}

    def _only(self, table: str, new_name: str) -> str:
        """A lone camera or model keeps its other settings. Several give way to one new one."""
        if len(self._table(table)) == 1:
            return next(iter(self._table(table)))
        self.tree[table] = {}
        return new_name

    def _is_path(self, key: Key) -> bool:
        kind = self._kinds.get(_general(key))
        return Path in (kind, *get_args(kind))

    def _anchored(self, key: Key, value: Any, folder: Path) -> Any:
        if not isinstance(value, str) or not value:
            return value
        general = _general(key)
        is_path = (
            self._is_path(key)
            or (general == ("cameras", "NAME", "source") and is_file(value))
            or (general in _BUNDLES and value not in (p.stem for p in SHIPPED.iterdir()))
        )
        if not is_path:
            return value
        # Path.expanduser raises for a user who does not exist.
        path = folder / os.path.expanduser(value.replace("\\", "/"))  # noqa: PTH111
        # A file named 0 must not turn into camera 0.
        return str(path if is_file(str(path)) else path.absolute())

    def _origin(self, key: Key) -> str:
        """Where this key was given, or else the keys around it."""
        for length in range(len(key), -1, -1):
            if found := [origin for given, origin in self._origins.items() if given[:length] == key[:length]]:
                return ", ".join(dict.fromkeys(found))
        return ""

    def _suggest(self, key: Key) -> str:
        *table, name = _general(key)
        name = name.lower().replace("-", "_")
        if habit := _HABITS.get((*table, name)):
            return habit
        every = [*self._kinds, *((short,) for short in SHORTHANDS)]
        beside = [other[-1] for other in every if list(other[:-1]) == table]
        if name not in beside:
            if (name,) in every:
                return "move it to the top of the file, above the first [table]"
            if homes := [other[:-1] for other in every if other[-1] == name]:
                return "it belongs under " + " or ".join(f"[{'.'.join(home)}]" for home in homes)
        if near := difflib.get_close_matches(name, set(beside) - {key[-1]}, 1):
            return f"did you mean {near[0]}?"
        return f"choose from {', '.join(beside)}"
