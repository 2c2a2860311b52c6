import csv
import json
import zipfile
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

from benchmarks.station import FIELD, alert, position
from calibration.reader import read_dataset
from edge.main import main
from edge.mqtt.messages import AlertDraft
from edge.mqtt.outbox import Outbox
from edge.mqtt.problems import Problems
from edge.mqtt.settings import OutboxSettings
from edge.position.track import TrackLog, TrackPoint
from edge.station.catalogue import Verdict
from edge.station.database import StoredAlert
from tests.edge.mqtt.keeping import put
from tests.edge.station.conftest import JPEG, NASTY_DEVICE, NASTY_LABEL

NOON = datetime(2024, 6, 1, 12, tzinfo=timezone.utc)


def report(folder, name, *options):
    out = folder / "out" / name
    assert main(["report", "--state-dir", str(folder), "--out", str(out), *options]) == 0
    return out


@pytest.fixture(params=["station", "device"])
def folder(request, tmp_path):
    """The same two alerts and track point, in a store that is still open."""
    alerts = [
        alert(NASTY_DEVICE, 1, label=NASTY_LABEL, time=NOON, position=position(0, 0)),
        alert(NASTY_DEVICE, 2, label="Oïdium", time=NOON + timedelta(days=2)),
    ]
    point = TrackPoint(time=NOON, leg="one", position=position(0, 0), footprint=[])
    if request.param == "station":
        store = request.getfixturevalue("store")
        with store.db:
            for each in alerts:
                store.add_alert(each)
            store.add_photo(NASTY_DEVICE, alerts[0].id, JPEG)
            store.add_track(NASTY_DEVICE, point)
    else:
        outbox = Outbox(tmp_path, OutboxSettings(), NASTY_DEVICE, Problems())
        request.addfinalizer(outbox.close)
        for each, jpeg in zip(alerts, (JPEG, None), strict=True):
            put(outbox, AlertDraft(**dict(each)), jpeg)
        TrackLog(tmp_path).append(point)
    return tmp_path


def test_every_form_holds_the_alerts_and_keeps_names_as_text(folder):
    with report(folder, "a.csv").open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["label"], first["device"]) == (f"'{NASTY_LABEL}", f"'{NASTY_DEVICE}")
    assert (first["lon"], second["lon"], second["label"]) == (str(FIELD[1]), "", "Oïdium")

    first, second = json.loads(report(folder, "a.geojson").read_bytes())["features"]
    assert (first["geometry"]["coordinates"], second["geometry"]) == (list(FIELD[::-1]), None)
    assert first["properties"]["label"] == NASTY_LABEL

    page = report(folder, "a.HTML").read_text(encoding="utf-8")
    assert "2 alerts" in page and "&lt;script&gt;" in page and "<circle" in page
    assert page.count("data:image/jpeg") == page.count("data:image/png") == 1
    assert not any(text in page for text in ("<script", "<img src=x", "://", "incomplete"))
    assert len(json.loads(report(folder, "b.geojson", "--since", "2024-06-03").read_bytes())["features"]) == 1


def test_a_report_says_what_it_lacks(tmp_path, store, catalogue):
    assert "0 alerts" in report(tmp_path, "empty.html").read_text()
    store.add_alert(alert("rover", 4))
    catalogue.mark(1, Verdict(mark="wrong"))
    page = report(tmp_path, "a.html").read_text()
    assert "0 alerts" in page and "1 more, marked wrong" in page and "not received yet: 3" in page


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "a.pdf"], "ends in .html"),
        (["--since", "01/02/2027"], "--since"),
        (["--since", "20270531"], "with hyphens"),
        (["--since", "2027-05-31", "--until", "2027-05-31"], "must be later"),
        (["--label", "grey mold"], "no alert has 'grey mold'"),
        (["--state-dir", "nowhere"], "holds neither"),
        (["--out", "a.zip"], "no marked alert"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tmp_path, store, monkeypatch, capsys, options, cause):
    monkeypatch.chdir(tmp_path)
    assert main(["report", "--state-dir", ".", "--out", "a.csv", *options]) == 1
    assert cause in capsys.readouterr().err
    assert all(file.name.startswith("station.db") for file in tmp_path.iterdir())


def test_marked_alerts_make_a_dataset(tmp_path, store, catalogue):
    middle = (0.25, 0.25, 0.75, 0.75)
    for n, (label, frame, box, mark, correction) in enumerate(
        [
            ("Gray Mold", 1, (100, 100, 200, 200), "right", None),
            ("Leaf Spot", 1, (200, 100, 260, 200), "right", None),
            ("Leaf Spot", 2, (0, 0, 9, 9), "wrong", None),
            ("Leaf Spot", 3, (0, 0, 9, 9), "wrong", NASTY_LABEL),
            ("Gray Mold", 4, (0, 0, 9, 9), "right", None),
            ("Blight", 5, (0, 0, 9, 9), None, None),
        ],
        1,
    ):
        time = NOON + timedelta(seconds=frame, milliseconds=n)
        store.add_alert(
            alert("rover", n, id=str(n), label=label, frame=frame, time=time, box=box, photo_box=middle)
        )
        store.add_photo("rover", str(n), JPEG)
        catalogue.mark(n, Verdict(mark=mark, correction=correction))
    zipfile.ZipFile(report(tmp_path, "a.zip")).extractall(tmp_path)
    dataset = read_dataset(tmp_path / "marked-alerts")
    samples = {sample.image.stem: sample for sample in dataset.samples}
    assert {name: sorted(dataset.names[i] for i in it.class_ids) for name, it in samples.items()} == {
        "alert-1": ["Gray Mold", "Leaf Spot"],
        "alert-2": ["Leaf Spot"],
        "alert-3": [],
        "alert-4": [NASTY_LABEL],
        "alert-5": ["Gray Mold"],
    }
    assert np.allclose(sorted(samples["alert-1"].xyxy.tolist()), [middle, (0.75, 0.25, 1, 0.75)])
    assert [sample.image.read_bytes() for sample in dataset.split("val")] == [JPEG]

    zipfile.ZipFile(report(tmp_path, "b.zip", "--label", "Gray Mold")).extractall(tmp_path / "b")
    filtered = read_dataset(tmp_path / "b/marked-alerts").samples
    assert {it.image.stem: len(it.class_ids) for it in filtered} == {"alert-1": 2, "alert-5": 1}


def test_severity_and_opinion_beside_alerts_that_lack_them_or_mean_something_else(store, tmp_path):
    opinion = {"label": NASTY_LABEL, "score": 0.75, "agrees": False, "model": "leaves@1"}
    extras = [{"severity": 0.0, "second_opinion": opinion}, {"severity": "high"}, {}]
    with store.db:
        for seq, extra in enumerate(extras, 1):
            store.add_alert(StoredAlert(**dict(alert("rover", seq, time=NOON)) | extra))
        store.db.execute(
            "UPDATE bodies SET body = json_remove(body, '$.severity', '$.second_opinion') WHERE n = 3"
        )
    with report(tmp_path, "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [
            (row["severity"], row["opinion_label"], row["opinion_agrees"]) for row in csv.DictReader(file)
        ]
    assert rows == [("0.0", f"'{NASTY_LABEL}", "False"), ("", "", ""), ("", "", "")]
    features = json.loads(report(tmp_path, "a.geojson").read_bytes())["features"]
    assert [it["properties"]["opinion_score"] for it in features] == [0.75, None, None]
    page = report(tmp_path, "a.html").read_text()
    assert (
        page.count("% of the leaf") == page.count("Second opinion differs") == 1 and "<img src=x" not in page
    )
