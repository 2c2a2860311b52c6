"""The station with real daemons."""

import json
from contextlib import ExitStack

import jsonschema
import pytest

from benchmarks.daemon_rig import Row, running, spot_daemon
from benchmarks.station import alert
from edge.fleet import replay
from edge.fleet.keys import create_key, public_text
from edge.mqtt.messages import AlertDraft
from edge.mqtt.outbox import Outbox
from edge.mqtt.problems import Problems
from edge.mqtt.settings import OutboxSettings
from edge.mqtt.store import Store
from edge.sources import LiveSource
from edge.station import views
from edge.station.schema import schemas
from tests.conftest import ROOT
from tests.edge.broker import wait_for
from tests.edge.mqtt.keeping import put
from tests.edge.station.conftest import JPEG, NASTY_DEVICE


def start_daemon(ground, step=0, **settings):
    camera = LiveSource("row", lambda: Row().pictures(step, fps=15))
    daemon, _ = spot_daemon(
        ground.folder / "device", ground.broker.url, {"left": camera}, status_s=0.2, **settings
    )
    ground.enter(running(daemon))
    return daemon


def test_a_station_that_was_away_while_the_broker_lost_its_queue_gets_every_alert(ground, monkeypatch):
    monkeypatch.setattr(replay, "MAX_ALERTS", 25)
    with ExitStack() as stack:
        ground.station(stack)
    outbox = Outbox(ground.folder / "device", OutboxSettings(), "rig", Problems())
    drafts = [AlertDraft(**dict(alert("rig", 1, photo_box=(0, 0, 1, 1)))) for _ in range(68)]
    made = [put(outbox, draft, JPEG) for draft in drafts]
    outbox.close()
    full = Store(ground.folder / "device/outbox.db", 1 << 30, "rig")
    assert full._drop("alerts", False) == 8
    full.close()
    daemon = start_daemon(ground, scouting={"thresholds": {"Angular Leafspot": 1}})
    ground.client.wait("images", 68)
    wait_for(lambda: not daemon.status().delivery.picture_backlog)
    ground.broker.restart()
    wait_for(ground.client.subscribed.is_set)

    page = ground.station()
    # One from the middle, whose photo is lost too. Only the status shows the rest of the tail.
    ground.publish("rig", "alerts", made[10])
    wait_for(lambda: sum(bool(found["photo"]) for found in page.get("/api/alerts")) == 60)
    assert sorted(found["id"] for found in page.get("/api/alerts")) == sorted(each.id for each in made[8:])
    assert (page.device("rig")["missing"], page.device("rig")["gone"]) == (0, 8)


def test_a_live_view_lasts_while_it_is_watched_and_real_messages_fit_the_schemas(ground, monkeypatch):
    monkeypatch.setattr(views, "LEASE_S", 1)
    monkeypatch.setattr(views, "RENEW_S", 0.5)
    key = create_key(ground.folder / "key")
    page = ground.station(fleet_key=ground.folder / "key")
    settings = {"fleet": {"public_key": public_text(key)}, "home_assistant": {"enabled": True}}
    daemon = start_daemon(ground, 20, device_id=NASTY_DEVICE, position={"lat": 52, "lon": 5}, **settings)
    assert page.alerts(1)[0]["device"] == NASTY_DEVICE
    wait_for(
        lambda: page.device(NASTY_DEVICE).get("condition") == "working" and page.get("/api/map")["covered"]
    )
    assert not ground.client.on("live")
    assert wait_for(lambda: page.listener.views.watch(NASTY_DEVICE, "left", None).get("frame"))["size"] == [
        320,
        192,
    ]
    wait_for(lambda: not daemon.status().fleet.watched)

    for kind, schema in schemas().items():
        if kind == "order":
            messages = [json.loads(it["order"]) for it in ground.client.json("command") if "order" in it]
        else:
            messages = wait_for(lambda kind=kind: ground.client.json(kind))
        validator = jsonschema.Draft202012Validator(schema)
        validator.check_schema(schema)
        fields = schema.get("properties") or schema["$defs"][schema["$ref"].split("/")[-1]]["properties"]
        assert not validator.is_valid(messages[0] | dict.fromkeys(fields, ()))
        for message in messages[:20]:
            validator.validate(message)
            assert set(message) <= set(fields)


def test_a_device_with_no_key_refuses_a_live_view_and_the_page_learns_why(ground):
    page = ground.station()
    start_daemon(ground)
    wait_for(lambda: page.device("rig").get("condition") == "working")

    def watch():
        return json.loads(page.ask("/api/live?device=rig&camera=left", "POST", X_Leafscout="1")[1])

    assert "leafscout fleet key" in watch()["error"]
    create_key(ground.folder / "leafscout/fleet.key")
    wait_for(lambda: "The device refuses" in watch().get("problem", ""))


@pytest.mark.parametrize("kind", schemas())
def test_the_published_schema_is_current(kind):
    def fields(schema):
        parts = {"": schema, **schema.get("$defs", {})}
        return {name: (list(it.get("properties", ())), it.get("required")) for name, it in parts.items()}

    published = json.loads((ROOT / "docs/schema" / f"{kind}.json").read_bytes())
    assert fields(published) == fields(schemas()[kind]), "run: python -m edge.station.schema docs/schema"
