"""The payloads. Readers ignore fields that they do not know, so adding one does not change `v`."""

from datetime import timezone
from typing import Annotated, Any, Literal

from pydantic import (
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from edge.position.place import Position


def iso_time(moment: AwareDatetime) -> str:
    return moment.astimezone(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _encodable(text: Any) -> Any:
    """A file's name need not be UTF-8, and JSON must be."""
    return text.encode(errors="replace").decode() if isinstance(text, str) else text


Timestamp = Annotated[AwareDatetime, PlainSerializer(iso_time, when_used="json")]
Text = Annotated[str, BeforeValidator(_encodable)]
Box = tuple[float, float, float, float]


class Message(BaseModel):
    """The base of every payload. A field's docstring is its description."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Opinion(Message):
    """What a classifier makes of a detector's box."""

    label: Text
    score: float
    agrees: bool | None = None
    """Whether that is the detector's label. Null if the classifier has no class of that name."""
    model: Text


class AlertDraft(Message):
    """A finding, before the outbox has numbered it."""

    v: Literal[1] = 1
    camera: Text
    source: Text
    """The file, device or stream that the frame came from, with no password."""
    time: Timestamp
    """When the frame was captured, by the device's wall clock."""
    clock_trusted: bool
    """False if that clock was not known to be set. Then order alerts by `seq`."""
    frame: int = Field(ge=0)
    """Counts the source's frames from 0."""
    label: Text
    score: float
    box: Box
    """x1, y1, x2, y2 in that frame's pixels."""
    photo_box: Box | None = None
    """The same box in the alert's picture, as shares of its width and height."""
    sightings: int = Field(default=1, ge=1)
    """In how many frames the finding had been seen."""
    model: Text
    position: Position | None = None
    severity: float | None = Field(default=None, ge=0, le=1)
    """The share of the leaf in the box that is yellow or brown. Null unless asked for and a leaf is seen."""
    second_opinion: Opinion | None = None
    """Null unless one is configured and it answered."""


class Alert(AlertDraft):
    """One finding, on `alerts`."""

    id: str
    """Opaque, and the same on every resend."""
    epoch: str
    """Names the store that numbered this alert."""
    seq: int = Field(ge=1)
    """Counts from 1, without gaps, within the epoch."""
    device: str


class Detection(Message):
    label: Text
    score: float
    box: Box


class RemarkedDetection(Detection):
    severity: float | None = Field(default=None, ge=0, le=1)
    """Only from `detect --severity`."""
    second_opinion: Opinion | None = None
    """Only from `detect --second-opinion`."""

    @model_serializer(mode="wrap")
    def _without_absent_remarks(self, serialise: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {key: value for key, value in serialise(self).items() if value is not None}


class FrameResult(Message):
    """One frame's result, on `detections`. A line of `detect --json` lacks the last four fields."""

    model_config = ConfigDict(extra="allow")

    v: Literal[1] = 1
    source: Text
    frame: int
    size: tuple[int, int]
    """The frame's width and height."""
    detections: list[RemarkedDetection]
    """The highest score first."""
    timing_ms: dict[str, float]
    device: str | None = None
    camera: Text | None = None
    time: Timestamp | None = None
    model: Text | None = None


class Dropped(Message):
    """What was given up. Detections count from the daemon's start; the rest over the life of the outbox."""

    alerts: int = 0
    """Never sent: lost."""
    pictures: int = 0
    """Never sent: lost."""
    sent_alerts: int = 0
    """Sent, and no longer kept for replay."""
    sent_pictures: int = 0
    detections: int = 0


class DeliveryStatus(Message):
    """The link and the outbox, as part of `status`."""

    connected: bool = False
    protocol: Literal["5", "3.1.1"] | None = None
    reconnects: int = 0
    epoch: str = ""
    last_seq: int = 0
    """The newest alert of the epoch, so that a subscriber can see that it missed the last ones."""
    backlog: int = 0
    """Alerts that the broker has not accepted yet."""
    picture_backlog: int = 0
    sent: int = 0
    """Alerts that the broker has accepted since the daemon started."""
    refused: int = 0
    """How often a message was denied or too large, since the daemon started."""
    dropped: Dropped = Dropped()
    durable: bool = True
    """False while alerts are held in memory, because the disk will not take them."""
    disk_bytes: int = 0
    problem: str | None = None
    """What is wrong now, with the fix."""
    last_problem: str | None = None
    """The latest problem, even if it has passed: an outage can only be told of afterwards."""
