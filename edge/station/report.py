"""The field report, as HTML, CSV or GeoJSON."""

import base64
import codecs
import csv
import json
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from edge.station.catalogue import Catalogue, Filter
from edge.station.export import write_dataset_zip
from edge.station.fieldmap import View, draw_map

MAX_CARDS = 300
COLOURS = ("#d1495b", "#e08a00", "#3a7bd5", "#8e5bd0", "#00998f", "#c2549d", "#8a6d3b", "#5c6f82")
"""For the labels, in order of their first alert."""
_TEXT = ("at", "device", "camera", "label", "score", "mark", "correction")
_PLACE = ("lat", "lon", "accuracy_m", "of")
_DETAIL = ("source", "frame", "sightings", "model", "time", "clock_trusted", "id", "epoch", "seq")
_OPINION = ("label", "score", "agrees", "model")
_REMARKS = ("severity", *(f"opinion_{key}" for key in _OPINION))


def _remarks(alert: dict[str, Any]) -> list[Any]:
    return [alert["severity"], *((alert["second_opinion"] or {}).get(key) for key in _OPINION)]


def _oldest_first(catalogue: Catalogue, wanted: Filter) -> Iterator[dict[str, Any]]:
    return catalogue.read(catalogue.find(wanted)[::-1])


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(catalogue: Catalogue, wanted: Filter, out: IO[bytes]) -> None:
    # Excel needs the mark to read UTF-8. Without quotes, one that splits at `;` would find formulas inside.
    writer = csv.writer(codecs.getwriter("utf-8-sig")(out), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*_TEXT, *_PLACE, "x1", "y1", "x2", "y2", *_DETAIL, *_REMARKS])
    for alert in _oldest_first(catalogue, wanted):
        place = [(alert["position"] or {}).get(key) for key in _PLACE]
        row = [*(alert[key] for key in _TEXT), *place, *alert["box"], *(alert[key] for key in _DETAIL)]
        writer.writerow(map(_cell, row + _remarks(alert)))


def write_geojson(catalogue: Catalogue, wanted: Filter, out: IO[bytes]) -> None:
    """A point for each alert. One with no position keeps its place in the table, with no geometry."""
    out.write(b'{"type": "FeatureCollection", "features": [')
    for index, alert in enumerate(_oldest_first(catalogue, wanted)):
        position = alert["position"] or {}
        point = {"type": "Point", "coordinates": [position["lon"], position["lat"]]} if position else None
        properties = {key: alert[key] for key in (*_TEXT, *_DETAIL, "box")}
        properties |= {key: position.get(key) for key in ("accuracy_m", "of")}
        properties |= dict(zip(_REMARKS, _remarks(alert), strict=True))
        feature = {"type": "Feature", "geometry": point, "properties": properties}
        out.write((",\n" if index else "\n").encode() + json.dumps(feature, ensure_ascii=False).encode())
    out.write(b"\n]}\n")


def write_html(catalogue: Catalogue, wanted: Filter, out: IO[bytes]) -> None:
    """One file with no script, for mail or print. Alerts marked wrong count only if they are asked for."""
    tally, numbers = catalogue.tally(wanted), catalogue.find(wanted)
    labels, devices = Counter(tally["labels"]), Counter(tally["devices"])
    confirmed = catalogue.tally(wanted.model_copy(update={"mark": "right"}))["labels"]
    left_out = 0
    if wanted.mark is None:
        only_wrong = wanted.model_copy(update={"mark": "wrong"})
        wrong = catalogue.tally(only_wrong)
        labels, devices = labels - Counter(wrong["labels"]), devices - Counter(wrong["devices"])
        numbers, left_out = numbers[~np.isin(numbers, catalogue.find(only_wrong))], wrong["total"]
    cards = list(catalogue.read(numbers[:MAX_CARDS]))
    for card in cards:
        card["jpeg"] = base64.b64encode(catalogue.photo(card["n"]) or b"").decode()
    places = catalogue.places(wanted)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["local"] = _local
    page = environment.from_string(
        Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    ).render(
        total=len(numbers),
        span=[alert["at"] for alert in catalogue.read(numbers[[-1, 0]])] if len(numbers) else None,
        filters=wanted.model_dump(mode="json", exclude_none=True),
        labels=(+labels).most_common(),
        confirmed=confirmed if wanted.mark in (None, "right") else {},
        devices=(+devices).most_common(),
        colours={name: COLOURS[index % len(COLOURS)] for index, name in enumerate(places.names)},
        left_out=left_out,
        missing={name: it for name, it in catalogue.missing().items() if wanted.device in (None, name)},
        unplaced=max(0, len(numbers) - len(places.n)),
        map=draw_map(places, catalogue.ground(wanted), View(width=900, height=520)),
        cards=cards,
    )
    out.write(page.encode())


def _local(at: str) -> str:
    return f"{datetime.fromisoformat(at.replace('Z', '+00:00')).astimezone():%Y-%m-%d %H:%M:%S %Z}"


WRITERS: dict[str, Callable[[Catalogue, Filter, IO[bytes]], None]] = {
    "html": write_html,
    "csv": write_csv,
    "geojson": write_geojson,
    "zip": write_dataset_zip,
}
