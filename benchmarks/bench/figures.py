"""The figures of a run, named once for the terminal, the page and the comparison."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from benchmarks.bench.results import Result, Run, Spread

STAGES = ("preprocess", "inference", "postprocess")
Value = Spread | float | bool | None


class Figure(NamedTuple):
    title: str
    get: Callable[[Result], Value]
    digits: int = 1
    better: Literal["higher", "lower", "accurate"] | None = None
    """How a comparison judges it, if at all."""

    def number(self, result: Result) -> float | None:
        value = self.get(result)
        return value.p50 if isinstance(value, Spread) else value

    def text(self, result: Result) -> str:
        value = self.get(result)
        if isinstance(value, Spread):
            return " / ".join(f"{ms:.{self.digits}f}" for ms in (value.p50, value.p95, value.p99))
        if isinstance(value, bool):
            return "YES" if value else "no"
        return "-" if value is None else f"{value:.{self.digits}f}"


def _stage(name: str) -> Figure:
    return Figure(f"  {name}, ms", lambda it: it.stages_ms.get(name), 1 if name == "inference" else 2)


FIGURES = (
    Figure("Frames per second", lambda it: it.fps, better="higher"),
    Figure("One frame, ms", lambda it: it.latency_ms, better="lower"),
    *map(_stage, STAGES),
    Figure("At the camera's pace, ms", lambda it: it.paced_ms),
    Figure("Capture to subscriber, ms", lambda it: it.subscriber_ms),
    Figure("Start-up, s", lambda it: it.start_s, 2),
    Figure("Memory, MiB", lambda it: it.memory_mib, 0, better="lower"),
    Figure("Findings per frame", lambda it: it.findings_per_frame),
    Figure("mAP50", lambda it: it.map50, 3),
    Figure("mAP50-95", lambda it: it.map50_95, 3, better="accurate"),
    Figure("Accuracy", lambda it: it.accuracy, 3, better="accurate"),
    Figure("Power flat out, W", lambda it: it.heat.watts),
    Figure("Energy flat out, J a frame", lambda it: it.heat.joules_per_frame, 3, better="lower"),
    Figure("Power at pace, W", lambda it: it.paced_heat.watts),
    Figure("Energy at pace, J a frame", lambda it: it.paced_heat.joules_per_frame, 3),
    Figure("Hottest, C", lambda it: it.heat.peak_c),
    Figure("Throttled", lambda it: it.heat.throttled),
)


def rows(run: Run) -> list[list[str]]:
    """A heading row, then each figure that was measured."""
    measured = [it for it in FIGURES if any(it.get(result) is not None for result in run.results)]
    heading = ["", *(result.name for result in run.results)]
    return [heading, *([figure.title, *map(figure.text, run.results)] for figure in measured)]


def conditions(run: Run) -> list[str]:
    lines = [
        f"{run.model} at {run.input_size[0]}x{run.input_size[1]} on {run.machine}",
        f"Frames: {run.frame_size[0]}x{run.frame_size[1]}, from {run.source}. The camera's pace is "
        f"{run.camera_fps:g} fps, and the broker is {run.broker} on loopback.",
        "Times are p50 / p95 / p99.",
    ]
    if run.scored_on:
        lines.append(f"Accuracy is on {run.scored_on}.")
    if run.power_mode:
        lines.append(f"Power mode: {run.power_mode}.")
    if all(result.heat.watts is None for result in run.results):
        lines.append("This machine has no power sensor that can be read.")
    return lines


def leads(run: Run) -> list[str]:
    ours = max((result for result in run.results if not result.peer), key=lambda result: result.fps)
    return [
        f"{ours.name} gives {ours.fps / peer.fps:.2f}x the frames per second of {peer.name}."
        for peer in run.results
        if peer.peer
    ]


def as_text(table: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join("   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table)
