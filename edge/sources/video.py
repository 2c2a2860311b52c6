"""Video files, through FFmpeg's libraries."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from calibration.errors import LeafscoutError
from edge.frame import Frame
from edge.sources.source import MAX_VIDEO_PIXELS, FileSource, check_size

_TURNS = {90: cv2.ROTATE_90_COUNTERCLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_CLOCKWISE}
# Containers round their lengths, and a sound track may be padded.
_LENGTH_SLACK_S = 0.3


def upright_bgr(picture: av.VideoFrame, converter: VideoReformatter) -> np.ndarray:
    """Pass one converter for a whole stream: setting it up costs more than a conversion."""
    image = converter.reformat(picture, format="bgr24").to_ndarray()
    turn = _TURNS.get(picture.rotation % 360)
    # A copy, since glibc reuses FFmpeg's aligned buffers poorly if several are held at once.
    return image.copy() if turn is None else cv2.rotate(image, turn)


def video_stream(container: InputContainer) -> av.VideoStream:
    # FFmpeg would draw a text file as a video of a terminal.
    if not container.streams.video or container.format.name == "tty":
        raise LeafscoutError("it holds no video")
    stream = container.streams.video[0]
    if stream.codec_context is None:
        raise LeafscoutError("its video codec is unknown: use H.264, H.265 or MJPEG")
    check_size(stream.codec_context.width, stream.codec_context.height)
    stream.codec_context.options["max_pixels"] = str(2 * MAX_VIDEO_PIXELS)  # The size can change midway.
    return stream


def open_video(path: Path) -> FileSource:
    try:
        # A playlist could otherwise send FFmpeg to the network.
        container = av.open(
            f"file:{path}", container_options={"protocol_whitelist": "file"}, metadata_errors="replace"
        )
    except av.FFmpegError as error:
        raise LeafscoutError(
            f"{path} is damaged, or is not a photo or a video ({error.strerror}): copy it again"
        ) from None
    try:
        stream = video_stream(container)
    except LeafscoutError as error:
        container.close()
        raise LeafscoutError(f"{path}: {error}") from None
    rate = stream.average_rate or stream.guessed_rate
    fps = float(rate) if rate else None
    return FileSource(str(path), _frames(path, container, stream, fps or 30.0), fps)


def _frames(path: Path, container: InputContainer, stream: av.VideoStream, fps: float) -> Iterator[Frame]:
    """All that can be decoded, then an error if that was not the whole file."""
    with container:
        decoder, converter = _Decoder(container, stream), VideoReformatter()
        declared_s = max((container.duration or 0) / av.time_base, stream.frames / fps)
        count, stream_s, previous = 0, -1 / fps, None
        for picture in decoder.pictures():
            # Timestamps may be absent, or start again where recordings were joined.
            step_s = 0.0 if previous is None or picture.time is None else picture.time - previous
            stream_s, previous = stream_s + (step_s if step_s > 0 else 1 / fps), picture.time
            yield Frame(upright_bgr(picture, converter), count, time.monotonic(), stream_s)
            count += 1
    if not count:
        raise LeafscoutError(f"{path} holds no frame that can be decoded: copy it again")
    if decoder.length_s < declared_s - _LENGTH_SLACK_S - 1 / fps:
        raise LeafscoutError(
            f"{path} is cut short: it ends at {decoder.length_s:.1f} s of {declared_s:.1f} s. Copy it again"
        )
    if decoder.damaged:
        raise LeafscoutError(f"{path} is damaged in places; {count} frames were read. Copy it again")


class _Decoder:
    """Decodes past damage, and keeps note of it."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self._container, self._stream = container, stream
        stream.thread_type = "AUTO"
        self.damaged = False
        self._first_s, self._last_s = math.inf, 0.0

    @property
    def length_s(self) -> float:
        """Some containers count their length from zero, and some from the first packet."""
        return self._last_s - min(self._first_s, 0.0)

    def pictures(self) -> Iterator[av.VideoFrame]:
        try:
            for packet in self._container.demux():
                self._measure(packet)
                if packet.stream.index == self._stream.index and packet.size:
                    self.damaged |= packet.is_corrupt
                    yield from self._decode(packet)
        except av.FFmpegError:
            self.damaged = True
        flush = av.Packet()
        if self._stream.time_base:  # Or the last frames would have no time.
            flush.time_base = self._stream.time_base
        yield from self._decode(flush)

    def _measure(self, packet: av.Packet) -> None:
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None:
            self._first_s = min(self._first_s, float(stamp * packet.time_base))
            self._last_s = max(self._last_s, float((stamp + (packet.duration or 0)) * packet.time_base))

    def _decode(self, packet: av.Packet) -> list[av.VideoFrame]:
        try:
            pictures = self._stream.codec_context.decode(packet)
        except av.FFmpegError:
            self.damaged = True
            return []
        self.damaged |= any(picture.is_corrupt for picture in pictures)
        return pictures
