"""A comparison's report, as tables and plots."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from engines.builder.plots import confusion, plain, png
from engines.training.search.page import Section, number, title_of

Report = Mapping[str, Any]
SIGNIFICANT = 0.05
MOST_IN_LEGEND = 20


def _mean(spread: Mapping[str, float | None] | None) -> str:
    if not spread or spread["deviation"] is None:
        return number(spread["mean"] if spread else None)
    return f"{spread['mean']:.4f} ± {spread['deviation']:.4f}"


def _ranking(report: Report) -> Section:
    metric, split = report["metric"], report["split"]
    figures = [
        key for key in next((it["scores"] for it in report["entries"] if it["scores"]), ()) if key != metric
    ]
    notes = [
        f"Ranked by {title_of(metric)} on validation. The other figures are in FP32, on the {split} split "
        f"of {report['dataset']} ({report['photos']} photos): the mean ± the standard deviation of the seeds."
    ]
    if split != "test":
        notes.append("There is no test split, and validation also chose each epoch, so the figures flatter.")
    if report["model_labelled"]:
        notes.append(
            "Class folders have no boxes, so the boxes that these figures rest on are model-labelled."
        )
    head = ["entry", "seeds", "validation", f"{split} {title_of(metric)}", *map(title_of, figures)]
    rows = [
        [
            it["name"],
            str(sum(bool(run["scores"]) for run in it["runs"])),
            _mean(it["validation"].get(metric)),
            *(_mean(it["scores"].get(key)) for key in (metric, *figures)),
        ]
        for it in report["entries"]
    ]
    return Section("Scores", notes, [head, *rows], in_terminal=True)


def _trade_off(report: Report, entries: Sequence[Report]) -> str:
    metric = report["metric"]
    figure = Figure((6.4, 4.2))
    axes = figure.subplots()
    for index, it in enumerate(entries):
        deployed, seeds, colour = it["deployed"], it["scores"][metric], f"C{index % 10}"
        ms = deployed["latency_ms"]["p50"]
        axes.errorbar(ms, seeds["mean"], seeds["deviation"], fmt="_", color=colour, capsize=6, alpha=0.6)
        label = plain(f"{it['name']} ({deployed['precision'].upper()})")
        axes.plot(ms, deployed["scores"][metric], "os^Dv"[index // 10 % 5], color=colour, label=label)
    times = [it["deployed"]["latency_ms"]["p50"] for it in entries]
    axes.set(xscale="log", xlim=(min(times) / 2, max(times) * 2), xlabel="Median milliseconds for a frame")
    axes.set(ylabel=f"{title_of(metric)} on {report['split']}")
    axes.set_title("Dots: the bundles. Bars: the seeds in FP32, mean ± deviation", size=10)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    return png(figure)


def _deployment(report: Report, entries: Sequence[Report]) -> Section:
    metric = title_of(report["metric"])
    head = ["entry", "parameters", "seed", "precision", metric, "bundle MB", "median ms", "p95 ms"]
    rows = [
        [
            entry["name"],
            number(entry["parameters"], ","),
            str(it["seed"]),
            it["precision"],
            number(it["scores"][report["metric"]]),
            number(it["bytes"] / 1e6, ".3f"),
            *(number(it["latency_ms"][key], ".2f") for key in ("p50", "p95")),
        ]
        for entry in entries
        for it in [entry["deployed"]]
    ]
    machine = entries[0]["deployed"]["machine"]
    note = f"Each entry's best seed on validation, as a bundle: one frame at a time, on {machine}."
    plot = f"{metric} against latency", _trade_off(report, entries)
    return Section("Deployed", [note], [head, *rows], [plot], in_terminal=True)


def _verdict(test: Report) -> str:
    if test["holm"] is None:
        return "same gap in every seed"
    return "significant" if test["holm"] < SIGNIFICANT else "not significant"


def _t_tests(report: Report) -> Section:
    figure = f"{report['split']} {title_of(report['metric'])}"
    note = f"On the {figure}, paired by seed. Holm's p allows for the number of pairs."
    head = ["pair", "seeds", "difference", "t", "p", "Holm's p", f"at {SIGNIFICANT}"]
    rows = [
        [
            f"{it['first']} - {it['second']}",
            str(it["seeds"]),
            number(it["difference"], "+.4f"),
            number(it["t"], ".2f"),
            number(it["p"]),
            number(it["holm"]),
            _verdict(it),
        ]
        for it in report["t_tests"]
    ]
    return Section("Paired t-tests", [note], [head, *rows], in_terminal=True)


def _roc(report: Report, entry: Report) -> str:
    figure = Figure((4.6, 4.4))
    axes = figure.subplots()
    for index, it in enumerate(it for it in entry["classes"] if it["roc"]):
        label = plain(it["name"]) if index < MOST_IN_LEGEND else None
        style = "-" if index < 10 else "--"
        axes.plot([0, *report["false_positive_rates"]], [0, *it["roc"]], style, linewidth=1.2, label=label)
    axes.plot((0, 1), (0, 1), ":", color="grey", label="chance")
    title = "ROC, mean of the seeds" + (", photo by photo" if report["task"] == "detect" else "")
    axes.set(xlabel="False positive rate", ylabel="True positive rate", title=title)
    axes.legend(fontsize=7, loc="lower right")
    return png(figure)


def _details(report: Report, entry: Report) -> Section:
    figures = [key for key in entry["classes"][0] if key not in ("name", "count", "roc")]
    head = ["class", "objects" if report["task"] == "detect" else "images", *map(title_of, figures)]
    rows = [
        [it["name"], str(it["count"]), *(_mean(it[key] if it["count"] else None) for key in figures)]
        for it in entry["classes"]
    ]
    scored = [run for run in entry["runs"] if run["scores"]]
    each = ", ".join(f"seed {run['seed']} {run['scores'][report['metric']]:.4f}" for run in scored)
    names = [it["name"] for it in entry["classes"]]
    plots = [
        (
            "Confusion matrix",
            confusion("Confusion, summed over the seeds", names, np.array(entry["confusion"])),
        ),
        ("ROC curves", _roc(report, entry)),
    ]
    return Section(entry["name"], [f"{title_of(report['metric'])}: {each}"], [head, *rows], plots)


def sections(report: Report) -> list[Section]:
    found = [_ranking(report)]
    if report["missing"]:
        found.append(Section("Missing", report["missing"], in_terminal=True))
    if deployed := [it for it in report["entries"] if it["deployed"] and it["scores"]]:
        found.append(_deployment(report, deployed))
    if report["t_tests"]:
        found.append(_t_tests(report))
    return found + [_details(report, it) for it in report["entries"] if it["classes"]]
