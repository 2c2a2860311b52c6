"""A search's report: as plain data, and as tables and plots."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial, TrialState

from engines.builder.plots import plain, png
from engines.training.search.page import Section, number, title_of
from engines.training.search.settings import describe, show
from engines.training.search.statistics import correlations
from engines.training.search.tuning import SAMPLED, Tuning, best_of

Report = Mapping[str, Any]
IN_TERMINAL = 10
_SCORES = ("precision", "recall", "map50", "accuracy")
_STATES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


def _trial(plan: Tuning, trial: FrozenTrial) -> dict[str, Any]:
    recipe, row = plan.recipe(trial), trial.user_attrs.get("row", {})
    return {
        "number": trial.number,
        "stage": trial.user_attrs["stage"],
        "state": _STATES.get(trial.state, "running"),
        "settings": {key: getattr(recipe, key) for key in (*plan.factors, *plan.space)},
        "fitness": trial.value,
        "epoch": int(row["epoch"]) if row else None,
        "scores": {key: row[key] for key in _SCORES if key in row},
        "history": sorted(trial.intermediate_values.items()),
        "worker": trial.user_attrs.get("worker"),
        "cause": trial.user_attrs.get("cause"),
    }


def _correlation(plan: Tuning, rows: Sequence[Report]) -> dict[str, Any] | None:
    """Over the samples alone, if any: one factor at a time ties each setting to those before it."""
    done = [it for it in rows if it["state"] == "complete" and (not plan.space or it["stage"] in SAMPLED)]
    if not done:
        return None
    columns = {}
    for key in done[0]["settings"]:
        values = [it["settings"][key] for it in done]
        if getattr(plan.space.get(key), "log", False):
            key, values = f"log {key}", [math.log10(value) for value in values]
        columns[key] = values
    columns |= {title_of(key): [it["scores"][key] for it in done] for key in done[0]["scores"]}
    found = correlations({**columns, "fitness": [it["fitness"] for it in done]})
    return found and {**found, "trials": len(done)}


def summarise(plan: Tuning, trials: Sequence[FrozenTrial], about: Mapping[str, Any]) -> dict[str, Any]:
    rows, best = [_trial(plan, trial) for trial in trials], best_of(trials)
    return {
        "v": 1,
        **about,
        "split": "val",
        "factors": plan.factors,
        "best": next((row for row in rows if best and row["number"] == best.number), None),
        "trials": rows,
        "correlation": _correlation(plan, rows),
    }


def _table(rows: Sequence[Report]) -> list[list[str]]:
    scores = next((list(it["scores"]) for it in rows if it["scores"]), [])
    head = ["trial", "stage", "state", "fitness", *rows[0]["settings"], "epoch", *map(title_of, scores)]
    return [head] + [
        [
            *(str(it[key]) for key in ("number", "stage", "state")),
            number(it["fitness"]),
            *map(show, it["settings"].values()),
            number(it["epoch"], "d"),
            *(number(it["scores"].get(key)) for key in scores),
        ]
        for it in rows
    ]


def _progress(rows: Sequence[Report]) -> str:
    figure = Figure((5.2, 3.6))
    axes = figure.subplots()
    for state, marker, colour in (
        ("complete", "o", "#3c8a4e"),
        ("pruned", "v", "#9aa59d"),
        ("failed", "x", "C3"),
    ):
        if points := [(it["number"], it["fitness"] or 0) for it in rows if it["state"] == state]:
            axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=4, label=state)
    best = np.maximum.accumulate([it["fitness"] if it["state"] == "complete" else 0 for it in rows])
    axes.step(
        [it["number"] for it in rows], best, where="post", color="#e0a030", label="best so far", zorder=1
    )
    axes.set(xlabel="Trial", ylabel="Fitness on validation")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(fontsize=8, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return png(figure)


def _curves(report: Report) -> str:
    figure = Figure((5.2, 3.6))
    axes = figure.subplots()
    for it in (it for it in report["trials"] if it["history"]):
        best = it is report["best"]
        colour = "#e0a030" if best else "#3c8a4e" if it["state"] == "complete" else "#9aa59d"
        style = {"linewidth": 2, "zorder": 3} if best else {"linewidth": 0.8, "alpha": 0.6}
        axes.plot(*zip(*it["history"], strict=True), ".-", markersize=3, color=colour, **style)
    axes.set(xlabel="Epoch", ylabel="Fitness on validation")
    axes.set_title("The best in orange; pruned and failed in grey", size=10)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return png(figure)


def _factor(report: Report, key: str) -> tuple[str, str] | None:
    """The stage's own trials, beside the best before it, which was not trained again."""
    own = [it for it in report["trials"] if it["stage"] == key]
    before = [
        it for it in report["trials"] if own and it["number"] < own[0]["number"] and it["fitness"] is not None
    ]
    if not own:
        return None
    shown = own + ([max(before, key=lambda it: it["fitness"])] if before else [])
    shown.sort(key=lambda it: it["settings"][key])
    figure = Figure((3.2, 2.3))
    axes = figure.subplots()
    for place, it in enumerate(shown):
        marker, colour = (
            ("x", "C3") if it["fitness"] is None else ("o", "#3c8a4e" if it in own else "#4a78c0")
        )
        axes.plot(place, it["fitness"] or 0, marker, color=colour)
    ticks = [plain(show(it["settings"][key])) for it in shown]
    axes.set_xticks(range(len(shown)), ticks, rotation=40, ha="right", size=8)
    axes.set(title=key, ylabel="Fitness", xlim=(-0.5, len(shown) - 0.5))
    axes.grid(alpha=0.3)
    return f"Fitness against {key}", png(figure)


def _heat_map(correlation: Report) -> str:
    names, matrix = [plain(name) for name in correlation["names"]], np.array(correlation["matrix"])
    side = 1.5 + 0.5 * len(names)
    figure = Figure((side + 1, side))
    axes = figure.subplots()
    figure.colorbar(axes.imshow(matrix, cmap="RdBu", vmin=-1, vmax=1), shrink=0.8)
    for (row, column), value in np.ndenumerate(matrix):
        colour = "white" if abs(value) > 0.6 else "black"
        axes.text(column, row, f"{value:.2f}", ha="center", va="center", size=8, color=colour)
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
    axes.set_yticks(range(len(names)), names)
    return png(figure)


def sections(report: Report) -> list[Section]:
    rows, best = report["trials"], report["best"]
    states = ", ".join(f"{count} {state}" for state, count in Counter(it["state"] for it in rows).items())
    last = "mAP50" if report["task"] == "detect" else "accuracy"
    notes = [
        f"Fitness is 0.45 P + 0.45 R + 0.1 {last}, on the validation split of {report['dataset']}.",
        f"Trials: {states}.",
    ]
    if best:
        notes.append(
            f"Best: trial {best['number']}, {best['fitness']:.4f}, with {describe(best['settings'])}."
        )
        notes.append(f"The recipe as it is: {number(rows[0]['fitness'])}.")
    if report["skipped"]:
        notes.append(f"Skipped, for having no effect on this model: {', '.join(report['skipped'])}.")
    ranked = sorted(rows, key=lambda it: (it["state"] != "complete", -(it["fitness"] or 0)))
    plots = [("Fitness by trial", _progress(rows)), ("Fitness by epoch", _curves(report))]
    found = [Section("The best trials", notes, _table(ranked[:IN_TERMINAL]), plots, in_terminal=True)]
    if plots := [plot for key in report["factors"] if (plot := _factor(report, key))]:
        note = "Each factor starts from the best trial before it, in blue. A cross is a failure."
        found.append(Section("One factor at a time", [note], plots=plots))
    if correlation := report["correlation"]:
        note = f"Pearson's coefficient, over {correlation['trials']} complete trials."
        found.append(Section("Correlation", [note], plots=[("Correlation matrix", _heat_map(correlation))]))
    failures = [f"Trial {it['number']}: {it['cause']}." for it in rows if it["cause"]]
    return [*found, Section("All trials", failures, _table(rows))]
