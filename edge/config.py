"""What the configuration file may hold. `load_config` reads it, with flags and the environment over it."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from edge.config_layers import load
from edge.fleet.settings import FleetSettings, HomeAssistantSettings
from edge.mqtt.settings import MqttSettings, OutboxSettings
from edge.mqtt.topics import device_id_fault
from edge.position.settings import MountSettings, PositionSettings
from edge.scouting.settings import ScoutingSettings
from edge.section import Section
from edge.sources import CAMERA_FPS, CAMERA_SIZE

DEFAULT_MODEL = "strawberry"
MAX_CAMERAS = 16

Name = Annotated[str, Field(min_length=1, max_length=64)]
Text = Annotated[str, BeforeValidator(lambda given: str(given) if type(given) is int else given)]
Side = Annotated[int, Field(ge=16, le=8192)]


class ModelSettings(Section):
    bundle: str = Field(min_length=1)
    """A bundle file, or the name of a shipped model."""
    precision: Literal["fp32", "fp16", "int8"] | None = None
    """By default INT8 if it passed the gate, else FP16."""
    backend: Literal["auto", "tensorrt", "cpu"] = "auto"
    """`auto` is TensorRT wherever there is an NVIDIA GPU."""


class WatchSettings(ModelSettings):
    second_opinion: str | None = Field(default=None, min_length=1)
    """A classifier's bundle, which judges the box of each of this model's alerts."""


class CameraSettings(Section):
    source: Text = Field(min_length=1, repr=False)
    """A camera, a video, a photo or a folder. It may hold a password, so it is never shown."""
    models: list[str] | None = Field(default=None, min_length=1)
    """The names of the models that look at this camera. All of them by default."""
    size: tuple[Side, Side] = CAMERA_SIZE
    """The width and height to ask of a USB or CSI camera."""
    fps: float = Field(default=CAMERA_FPS, ge=1, le=240)
    """The frame rate to ask of a USB or CSI camera."""
    tiling: Literal["auto", "on", "off"] = "auto"
    """Whether to cut large frames into tiles, so that small lesions survive."""
    frozen_s: float | None = Field(default=None, gt=0)
    """How long exactly the same picture may last. By default 15 s for network video, else 5 s."""
    mount: MountSettings = MountSettings()

    @field_validator("size", mode="before")
    @classmethod
    def _width_x_height(cls, size: Any) -> Any:
        return size.lower().split("x") if isinstance(size, str) else size

    @field_validator("tiling", mode="before")
    @classmethod
    def _true_is_on(cls, tiling: Any) -> Any:
        return ("off", "on")[tiling] if isinstance(tiling, bool) else tiling


class MetricsSettings(Section):
    port: int | None = Field(default=None, ge=1, le=65535)
    """Serve Prometheus metrics on this port. Off by default."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. There is no login."""


def _default_state_dir() -> Path:
    if by_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(by_systemd.split(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "leafscout"


class Config(Section):
    device_id: Text = Field(default_factory=socket.gethostname, validate_default=True)
    """This device's name in topics and alerts. The host name by default."""
    state_dir: Path = Field(default_factory=_default_state_dir)
    """Holds the outbox, the covered track, and what the fleet has deployed and set."""
    status_s: float = Field(default=5.0, ge=0.1, le=300)
    """The time between status messages. A change of state is sent at once."""
    hang_s: float = Field(default=30.0, ge=0.1, le=3600)
    """How long the back end may give no result before the process ends."""
    second_opinion: str | None = Field(default=None, min_length=1)
    """A classifier's bundle, for every model that names no second opinion of its own."""
    severity: bool = False
    """Give each alert the diseased share of its leaf."""
    cameras: dict[Name, CameraSettings] = Field(default_factory=dict, max_length=MAX_CAMERAS)
    models: dict[Name, WatchSettings] = Field(
        default={"model": WatchSettings(bundle=DEFAULT_MODEL)}, min_length=1
    )
    mqtt: MqttSettings = MqttSettings()
    outbox: OutboxSettings = OutboxSettings()
    scouting: ScoutingSettings = ScoutingSettings()
    position: PositionSettings = PositionSettings()
    metrics: MetricsSettings = MetricsSettings()
    fleet: FleetSettings = FleetSettings()
    home_assistant: HomeAssistantSettings = HomeAssistantSettings()

    @field_validator("device_id")
    @classmethod
    def _fits_a_topic(cls, device_id: str) -> str:
        if fault := device_id_fault(device_id):
            raise ValueError(fault)
        return device_id

    @model_validator(mode="after")
    def _cameras_name_models(self) -> "Config":
        for name, camera in self.cameras.items():
            if unknown := sorted(set(camera.models or ()) - set(self.models)):
                raise ValueError(
                    f"cameras.{name}.models names {unknown[0]!r}, but there is no [models.{unknown[0]}]: "
                    f"choose from {', '.join(self.models)}"
                )
        return self

    def models_of(self, camera: str) -> list[str]:
        return list(dict.fromkeys(self.cameras[camera].models or self.models))


def load_config(file: Path | None, flags: Mapping[str, Any], environ: Mapping[str, str]) -> Config:
    """Flags win over `LEAFSCOUT_*` variables, and those over the file. A flag that is None was not given."""
    return load(Config, file, flags, environ)
