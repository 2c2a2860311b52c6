"""The status, for Prometheus."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from calibration.errors import LeafscoutError
from edge.status import CameraState, State, Status

Sample = tuple[str, dict[str, str], float | None]


def _samples(status: Status) -> Iterator[Sample]:
    for state in get_args(State):
        yield "state", {"state": state}, status.state == state
    yield "uptime_seconds", {}, status.uptime_s
    yield "clock_trusted", {}, status.clock_trusted
    yield "temperature_celsius", {}, status.temperature_c
    yield "broker_connected", {}, status.delivery.connected
    yield "backlog_alerts", {}, status.delivery.backlog
    yield "sent_alerts_total", {}, status.delivery.sent
    yield "lost_alerts_total", {}, status.delivery.dropped.alerts
    yield "outbox_bytes", {}, status.delivery.disk_bytes
    for name, camera in status.cameras.items():
        labels = {"camera": name}
        for state in get_args(CameraState):
            yield "camera_state", {**labels, "state": state}, camera.state == state
        for count in ("frames", "inferences", "dropped", "reconnects", "alerts", "held_back"):
            yield f"camera_{count}_total", labels, getattr(camera, count)
        yield "camera_result_age_seconds", labels, camera.result_age_ms and camera.result_age_ms / 1e3
    for name, model in status.models.items():
        for stage, ms in model.timing_ms.items():
            yield "stage_seconds", {"model": name, "stage": stage}, ms / 1e3
        if model.second_opinion:
            yield "opinions_given_total", {"model": name}, model.second_opinion.given
            yield "opinions_missed_total", {"model": name}, model.second_opinion.missed


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> list[Metric]:
        metrics: dict[str, Metric] = {}
        for name, labels, value in _samples(self._status()):
            if value is None:
                continue
            family = name.removesuffix("_total")
            if name not in metrics:
                kind = "gauge" if family == name else "counter"
                metrics[name] = Metric(f"leafscout_{family}", family.replace("_", " "), kind)
            metrics[name].add_sample(f"leafscout_{name}", labels, float(value))
        return list(metrics.values())


@contextmanager
def serve_metrics(host: str, port: int, status: Callable[[], Status]) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise LeafscoutError(
            f"cannot serve metrics on {host}:{port} ({error.strerror}): change metrics.host or metrics.port"
        ) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
