"""A comparison's report, as plain data. Entries are ranked on validation, whatever the test split says."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from calibration.files import as_text
from engines.training.search.matrix import Entry, Matrix
from engines.training.search.measure import FALSE_POSITIVE_RATES, Bench
from engines.training.search.statistics import paired_tests, spread
from engines.training.search.tuning import paper_fitness

log = logging.getLogger(__name__)

_FIGURES = ("accuracy", "precision", "recall", "f1", "map50", "map50_95", "ap50", "ap50_95")


def _figures(scores: Mapping[str, Any]) -> dict[str, float]:
    """Of a whole split, or of a training epoch, which spells one of them with a hyphen."""
    named = {key.replace("-", "_"): value for key, value in scores.items()}
    return {key: named[key] for key in _FIGURES if key in named} | {"fitness": paper_fitness(scores)}


def _spreads(rows: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    return {key: spread([row[key] for row in rows]) for key in (rows[0] if rows else ())}


def _classes(runs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    found = []
    for index, first in enumerate(runs[0]["classes"]):
        each = [run["classes"][index] for run in runs]
        rocs = [run["roc"][index] for run in runs if run["roc"][index]]
        found.append(
            {
                "name": first["name"],
                "count": first.get("images", first.get("objects")),
                **_spreads([{key: it[key] for key in _FIGURES if key in it} for it in each]),
                "auc": spread([it["auc"] for it in rocs]),
                "roc": np.mean([it["recalls"] for it in rocs], axis=0).round(4).tolist() if rocs else None,
            }
        )
    return found


def _entry(entry: Entry, done: Mapping[int, FrozenTrial], bench: Bench) -> dict[str, Any]:
    validation = {seed: _figures(trial.user_attrs["row"]) for seed, trial in done.items()}
    scored = {seed: found for seed, trial in done.items() if (found := bench.scores(trial))}
    runs = list(scored.values())
    return {
        "name": entry.name,
        "runs": [
            {"seed": seed, "validation": row, "scores": _figures(scored[seed]) if seed in scored else None}
            for seed, row in validation.items()
        ],
        "validation": _spreads(list(validation.values())),
        "scores": _spreads([_figures(run) for run in runs]),
        "parameters": runs[0]["parameters"] if runs else None,
        "classes": _classes(runs) if runs else [],
        "confusion": np.sum([run["confusion"] for run in runs], axis=0).tolist() if runs else None,
        "deployed": None,
    }


def compare(matrix: Matrix, trials: Sequence[FrozenTrial], bench: Bench, metric: str) -> dict[str, Any]:
    latest = matrix.latest(trials)
    rows, chosen, gaps = [], [], []
    for entry in matrix.entries:
        own = {seed: latest.get(entry.cell(seed)) for seed in matrix.seeds}
        done = {seed: it for seed, it in own.items() if it and it.state == TrialState.COMPLETE}
        rows.append(row := _entry(entry, done, bench))
        best_first = sorted(done.values(), key=lambda it: -_figures(it.user_attrs["row"])[metric])
        chosen.append(bench.deployable(best_first))
        for seed, trial in own.items():
            if seed not in done:
                cause = trial.user_attrs.get("cause") if trial else None
                gaps.append(f"{entry.name}, seed {seed}: {cause or 'It has not been trained to the end'}.")
        if done and not (chosen[-1] and all(run["scores"] for run in row["runs"])):
            folder = as_text(str(bench.out / entry.folder))
            gaps.append(f"{entry.name}: Some weights are on another machine. Copy its runs into {folder}.")
    # After every build, so that nothing of ours runs beside the timing.
    log.info("Timing the bundles")
    for row, trial in zip(rows, chosen, strict=True):
        if trial:
            deployed = bench.deployed(trial)
            row["deployed"] = {**deployed, "scores": _figures(deployed["scores"])}
    rows.sort(key=lambda row: -row["validation"][metric]["mean"] if row["runs"] else 1)
    by_seed = {
        row["name"]: {run["seed"]: run["scores"][metric] for run in row["runs"] if run["scores"]}
        for row in rows
    }
    return {
        "v": 1,
        "task": bench.task,
        "dataset": as_text(bench.dataset.root.name),
        "split": bench.split,
        "photos": len(bench.samples),
        "model_labelled": bench.model_labelled,
        "metric": metric,
        "seeds": list(matrix.seeds),
        "entries": rows,
        "t_tests": paired_tests(by_seed),
        "false_positive_rates": FALSE_POSITIVE_RATES.round(4).tolist(),
        "missing": gaps,
    }
