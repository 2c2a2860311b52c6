"""A report's three forms: tables for the terminal, JSON, and one self-contained HTML page."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from calibration.files import as_text, write_atomically

_TITLES = {
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "ap50": "AP50",
    "ap50_95": "AP50-95",
    "f1": "F1",
    "auc": "AUC",
}


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()
    """Its first row is the head."""
    plots: Sequence[tuple[str, str]] = field(default=())
    """Each one's description, and its data URL."""
    in_terminal: bool = False


def title_of(figure: str) -> str:
    return _TITLES.get(figure, figure)


def number(value: float | None, form: str = ".4f") -> str:
    return "-" if value is None else format(value, form)


def _as_lines(section: Section) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*section.table, strict=True)]
    rows = [
        "  ".join(
            [
                first.ljust(widths[0]),
                *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)),
            ]
        )
        for first, *rest in section.table
    ]
    return [section.title, *section.notes, *rows, ""]


def publish(
    out: Path, title: str, report: Mapping[str, Any], sections: Sequence[Section], as_json: bool
) -> None:
    source = files("engines.training.search").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    line = json.dumps(report, allow_nan=False)
    write_atomically(out / "report.json", f"{line}\n".encode())
    write_atomically(out / "report.html", as_text(template.render(title=title, sections=sections)).encode())
    if as_json:
        print(line)
    else:
        lines = [line for section in sections if section.in_terminal for line in _as_lines(section)]
        print(as_text("\n".join([*lines, f"Wrote {out / 'report.html'} and {out / 'report.json'}"])))
