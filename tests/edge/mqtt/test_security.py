"""TLS, logins, and the shipped broker configuration."""

import logging
import shutil
import signal
import subprocess
import traceback
from types import SimpleNamespace

import pytest

from benchmarks.chaos import draft, send
from calibration.errors import LeafscoutError
from edge.mqtt.login import Login
from edge.mqtt.settings import MqttSettings
from edge.mqtt.uplink import round_trip
from tests.conftest import ROOT
from tests.edge.broker import free_port, needs_mosquitto, wait_for

SECRET = "hunter2-swordfish"


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program")
    folder = tmp_path_factory.mktemp("certs")
    signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, extra in {
        "ca": "-nodes",
        "stranger": "-nodes",
        "locked": "-passout pass:sesame",
        "broker": f"-nodes {signed} -addext subjectAltName=IP:127.0.0.1",
        "rover": f"-nodes {signed}",
    }.items():
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.crt {extra}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def shipped(rig, certs):
    """systemd/mosquitto.conf as it is, but for its paths and addresses."""
    needs_mosquitto()
    shutil.copy(ROOT / "systemd" / "mosquitto.acl", rig.folder / "leafscout.acl")
    passwords = rig.folder / "leafscout.passwords"
    passwords.touch(0o600)
    for user in ("rover", "dashboard"):
        subprocess.run(["mosquitto_passwd", "-b", passwords, user, SECRET], check=True)

    def start(client_certificates=False):
        port, text = free_port(), (ROOT / "systemd" / "mosquitto.conf").read_text()
        for old, new in {
            "/etc/mosquitto/certs": certs,
            "/etc/mosquitto": rig.folder,
            "/var/lib/mosquitto": rig.folder,
            "listener 1883 127.0.0.1": "",
            "listener 8883": f"listener {port} 127.0.0.1",
        }.items():
            assert old in text
            text = text.replace(old, str(new))
        lines = [line.removeprefix("#") if client_certificates else line for line in text.splitlines()]
        broker = rig.broker(*(line for line in lines if not line.startswith(" ")), anonymous=False)
        return broker, SimpleNamespace(url=f"mqtts://127.0.0.1:{port}")

    return start


def test_a_device_reaches_a_dashboard_that_was_away_during_a_restart(rig, shipped, certs):
    broker, tls = shipped()
    dashboard = {"topic": "leafscout/+/alerts", "session": "desk", "login": ("dashboard", SECRET)}
    with rig.subscriber(broker, **dashboard):
        pass
    (rig.folder / "secret").write_text(SECRET + "\n")
    login = {"password_file": rig.folder / "secret", "ca_file": certs / "ca.crt"}
    assert "MQTT 5" in round_trip(MqttSettings(url=tls.url, **login), "rover")
    with rig.uplink(tls, **login) as uplink:
        send(uplink, draft(), bytes(4 << 20))
        for frame in range(1100):  # More than the default queue holds.
            send(uplink, draft(frame))
        assert uplink.drain(60) == 0
        assert uplink.health().picture_backlog == 0
    broker.restart(signal.SIGTERM)
    assert len(rig.subscriber(broker, **dashboard).wait("alerts", 1101)) == 1101


@pytest.mark.parametrize(
    ("login", "device", "cause"),
    [
        ({}, "rover", "refused the login"),
        ({"password": SECRET + "!"}, "rover", "refused the login"),
        ({"username": "rover", "password": SECRET}, "drone", "ACL"),
        ({"username": "dashboard", "password": SECRET}, "rover", "ACL"),
    ],
)
def test_nobody_else_can_speak_for_a_device_and_no_secret_shows(rig, shipped, caplog, login, device, cause):
    caplog.set_level(logging.DEBUG)
    broker, _ = shipped()
    with pytest.raises(LeafscoutError, match=cause) as caught:
        round_trip(MqttSettings(url=broker.url, **login), device)
    uplink = rig.uplink(broker, device, **login)
    send(uplink, draft())
    wait_for(lambda: cause in (uplink.health().problem or ""))
    assert uplink.health().backlog == 1
    shown = (
        caplog.text + uplink.health().model_dump_json() + "".join(traceback.format_exception(caught.value))
    )
    assert SECRET not in shown


def test_a_device_cannot_read_another(rig, shipped):
    broker, _ = shipped()
    seen = rig.subscriber(broker, login=("rover", SECRET))
    for name in ("dashboard", "rover"):
        with rig.uplink(broker, name, password=SECRET) as uplink:
            send(uplink, draft())
            assert uplink.drain(60) == 0
    assert [message.topic for message in seen.wait("alerts")] == ["leafscout/rover/alerts"]


def test_the_broker_is_verified(shipped, certs):
    broker, tls = shipped()
    for url, ca, cause in [
        (tls.url, None, "not trusted"),
        (tls.url, certs / "stranger.crt", "not trusted"),
        (tls.url.replace("127.0.0.1", "localhost"), certs / "ca.crt", "Hostname mismatch"),
        (tls.url.replace("mqtts", "mqtt"), None, "use mqtts://"),
        (broker.url.replace("mqtt", "mqtts"), certs / "ca.crt", "port"),
    ]:
        with pytest.raises(LeafscoutError, match=cause):
            round_trip(MqttSettings(url=url, ca_file=ca, password=SECRET), "rover")


def test_a_client_certificate_is_a_login(rig, shipped, certs, monkeypatch):
    _, tls = shipped(client_certificates=True)
    with pytest.raises(LeafscoutError, match=r"client certificate|cert_file"):
        round_trip(MqttSettings(url=tls.url, ca_file=certs / "ca.crt"), "rover")
    shutil.copy(certs / "rover.key", rig.folder / "mqtt-key")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(rig.folder))
    uplink = rig.uplink(tls, ca_file=certs / "ca.crt", cert_file=certs / "rover.crt")
    send(uplink, draft())
    assert uplink.drain(60) == 0


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"ca_file": "absent.crt"}, "No such file"),
        ({"ca_file": "ca.key"}, "PEM"),
        ({"cert_file": "rover.crt", "key_file": "stranger.key"}, "belong together"),
        ({"cert_file": "locked.crt", "key_file": "locked.key"}, "passphrase"),
    ],
)
def test_a_bad_certificate_file_shows_at_the_start(certs, files, cause):
    settings = MqttSettings(url="mqtts://127.0.0.1", **{key: certs / name for key, name in files.items()})
    with pytest.raises(LeafscoutError, match=cause):
        Login.load(settings, "rover")
