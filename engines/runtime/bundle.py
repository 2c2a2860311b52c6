"""A bundle: one portable zip that holds a model and all that is known of it."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from calibration.errors import LeafscoutError, describe_invalid
from calibration.files import write_atomically
from engines.runtime.manifest import FORMATS, PRECISIONS, Manifest

MAX_BUNDLE_BYTES = 1 << 30
SHIPPED = Path(__file__).parents[1] / "shipped"
MANIFEST, FLOAT_GRAPH, INT8_GRAPH, SELF_TEST = "manifest.json", "float.onnx", "int8.onnx", "selftest.npz"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError)


def graph_file(precision: str) -> str:
    return INT8_GRAPH if precision == "int8" else FLOAT_GRAPH


@dataclass(frozen=True, eq=False)
class Bundle:
    manifest: Manifest
    files: Mapping[str, bytes]

    @classmethod
    def load(cls, path_or_name: str | Path) -> "Bundle":
        """Read a bundle file, or a shipped model by its name."""
        path = _locate(path_or_name)
        with path.open("rb") as file:
            try:
                return _read(zipfile.ZipFile(file), path)
            except _DAMAGE as error:
                raise LeafscoutError(_why_unreadable(path, error)) from None

    def save(self, path: Path) -> None:
        buffer = io.BytesIO()
        members = {MANIFEST: self.manifest.model_dump_json(indent=1).encode(), **self.files}
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in members.items():
                # A bare ZipInfo carries no date, so the same build gives the same bytes.
                info = zipfile.ZipInfo(name)
                info.external_attr = 0o644 << 16
                archive.writestr(info, content, zipfile.ZIP_DEFLATED)
        write_atomically(path, buffer.getvalue())

    @cached_property
    def model_id(self) -> str:
        """The name with a digest of the graphs, such as `strawberry@3fa1c2`."""
        digest = hashlib.sha256()
        for name in (FLOAT_GRAPH, INT8_GRAPH):
            digest.update(self.files.get(name, b""))
        return f"{self.manifest.name}@{digest.hexdigest()[:6]}"

    def choose_precision(self, asked: str | None = None) -> str:
        """The precision asked for, or else INT8 if it passed the gate, or else FP16."""
        built, gate = self.manifest.precisions, self.manifest.gate
        if asked is None:
            gated = gate is not None and gate.status == "passed"
            return next((p for p in ["int8"] * gated + ["fp16", "fp32"] if p in built), "fp16")
        if asked not in PRECISIONS:
            raise LeafscoutError(f"unknown precision {asked!r}: choose from {', '.join(PRECISIONS)}")
        if graph_file(asked) not in self.files:
            raise LeafscoutError(
                f"{self.manifest.name} has no {asked} graph: build it again with --precision {asked}"
            )
        return asked

    def graph(self, precision: str) -> bytes:
        """The ONNX graph for a precision. FP16 is lowered from the float graph by the back end."""
        return self.files[graph_file(precision)]


def _locate(path_or_name: str | Path) -> Path:
    path = Path(path_or_name).expanduser()
    shipped = {bundle.stem: bundle for bundle in SHIPPED.glob("*.bundle")}
    if path.is_file():
        return path
    if str(path_or_name) in shipped:
        return shipped[str(path_or_name)]
    raise LeafscoutError(
        f"{path_or_name} is neither a bundle file nor a shipped model ({', '.join(sorted(shipped))})"
    )


def _read(archive: zipfile.ZipFile, path: Path) -> Bundle:
    if sum(member.file_size for member in archive.infolist()) > MAX_BUNDLE_BYTES:
        raise LeafscoutError(f"{path} unpacks to more than the limit of {MAX_BUNDLE_BYTES >> 20} MiB")
    fields = json.loads(archive.read(MANIFEST))
    # Looked at first, since a later format may not fit this manifest at all.
    if isinstance(fields, dict) and fields.get("format") not in FORMATS.values():
        raise LeafscoutError(
            f"{path} has bundle format {fields.get('format')}, and this release reads up to "
            f"{max(FORMATS.values())}: upgrade Leafscout"
        )
    manifest = Manifest.model_validate(fields)
    names = {FLOAT_GRAPH, SELF_TEST, *map(graph_file, manifest.precisions)}
    return Bundle(manifest, {name: archive.read(name) for name in sorted(names)})


def _why_unreadable(path: Path, error: Exception) -> str:
    if path.suffix == ".pt":
        return f"{path} is a checkpoint, not a bundle: make one with `leafscout build`"
    if path.suffix in (".engine", ".onnx"):
        return f"{path} is a bare model, not a bundle: give the file that `leafscout build --out` wrote"
    reason = describe_invalid(error) if isinstance(error, ValidationError) else error
    return f"{path} is damaged, or is not a Leafscout bundle ({reason}): copy or build it again"
