"""The `status` payload."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from edge.fleet.messages import FleetStatus
from edge.mqtt.messages import DeliveryStatus, Message, Text, Timestamp
from edge.position.locator import PositionHealth

THERMAL_ZONES = Path("/sys/class/thermal")

CameraState = Literal[
    "starting", "ok", "paused", "missing", "frozen", "black", "blurred", "finished", "unreadable"
]
State = Literal["starting", "healthy", "degraded", "paused", "blind", "stalled", "stopped", "failed"]


class CameraStatus(Message):
    state: CameraState
    """Only `ok` means that no alerts is good news. `finished` and `unreadable` are for files."""
    problem: Text | None = None
    source: Text
    size: tuple[int, int] | None = None
    fps: float = 0.0
    """Frames looked at in each second, lately."""
    inferred_fps: float = 0.0
    frames: int = 0
    """Frames looked at since the start."""
    inferences: int = 0
    dropped: int = 0
    """Frames that a newer one replaced before their turn came."""
    reconnects: int = 0
    alerts: int = 0
    held_back: int = 0
    """Findings that the rate cap kept from being sent."""
    result_age_ms: float | None = None
    """From capture to result, lately."""


class OpinionStatus(Message):
    model: Text
    description: Text | None = None
    """None until it has loaded."""
    given: int = 0
    missed: int = 0
    """Alerts that went out without an opinion."""
    problem: Text | None = None


class ModelStatus(Message):
    model: Text
    backend: str | None = None
    """None while the model is loading."""
    precision: str | None = None
    description: Text | None = None
    timing_ms: dict[str, float] = {}  # noqa: RUF012  Pydantic copies it.
    """The three stages, lately."""
    second_opinion: OpinionStatus | None = None


class Status(Message):
    v: Literal[1] = 1
    device: str
    time: Timestamp
    expires_s: float
    """If no other status has come in this long, the device is not working."""
    clock_trusted: bool
    clock_steps: int
    uptime_s: float
    state: State
    problem: Text | None = None
    fps: float
    """Of all the cameras together."""
    cameras: dict[str, CameraStatus]
    models: dict[str, ModelStatus]
    delivery: DeliveryStatus
    position: PositionHealth
    fleet: FleetStatus = FleetStatus()
    temperature_c: float | None = None
    """The hottest thermal zone, which on a Jetson includes the GPU."""


def overall(cameras: Iterable[CameraState], other_problem: bool) -> State:
    """The state of a daemon whose pipeline is running."""
    states = set(cameras) - {"finished"}
    if not states:
        return "stopped"
    if "paused" in states:
        return "paused"
    if "ok" not in states:
        return "starting" if "starting" in states else "blind"
    if other_problem or states - {"ok", "starting"}:
        return "degraded"
    return "starting" if "starting" in states else "healthy"


def temperature_c() -> float | None:
    readings = []
    for zone in THERMAL_ZONES.glob("thermal_zone*/temp"):
        # A Jetson's powered-down zones fail to read, and some boards' PMIC always says 100.
        with suppress(OSError, TypeError, ValueError):
            if b"PMIC" not in zone.with_name("type").read_bytes():
                readings.append(int(zone.read_bytes()) / 1000)
    return max((reading for reading in readings if -60 < reading < 150), default=None)
