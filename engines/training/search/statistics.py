"""Means, paired t-tests and correlations, with None wherever the data cannot give a figure."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from scipy import stats


def spread(values: Sequence[float]) -> dict[str, float | None]:
    """The mean, and the sample's standard deviation."""
    return {
        "mean": float(np.mean(values)) if len(values) else None,
        "deviation": float(np.std(values, ddof=1)) if len(values) > 1 else None,
    }


def paired_tests(results: Mapping[str, Mapping[int, float]]) -> list[dict[str, Any]]:
    """Two-sided, for each pair of entries, over the seeds that both have. `holm` allows for their number."""
    tests: list[dict[str, Any]] = []
    for (first, ours), (second, theirs) in combinations(results.items(), 2):
        gaps = np.array([ours[seed] - theirs[seed] for seed in ours if seed in theirs])
        if len(gaps) < 2:
            continue
        t = p = None
        # Equal gaps, which a small test split often gives, would make t infinite.
        if np.ptp(gaps) > 1e-9:
            t, p = map(float, stats.ttest_1samp(gaps, 0)[:2])
        names = {"first": first, "second": second}
        tests.append(
            {**names, "seeds": len(gaps), "difference": float(gaps.mean()), "t": t, "p": p, "holm": None}
        )
    floor = 0.0
    for rank, test in enumerate(sorted((it for it in tests if it["p"] is not None), key=lambda it: it["p"])):
        floor = test["holm"] = min(1.0, max(floor, test["p"] * (len(tests) - rank)))
    return tests


def correlations(columns: Mapping[str, Sequence[Any]]) -> dict[str, Any] | None:
    """Pearson's, among the columns that vary. A column of words becomes one of 0 and 1 for each word."""
    numbers: dict[str, list[float]] = {}
    for name, values in columns.items():
        if any(isinstance(value, str) for value in values):
            numbers |= {
                f"{name} {word}": [float(it == word) for it in values] for word in sorted(set(values))
            }
        else:
            numbers[name] = [float(value) for value in values]
    varying = {name: values for name, values in numbers.items() if len(values) > 2 and np.ptp(values) > 1e-12}
    if len(varying) < 2:
        return None
    return {"names": list(varying), "matrix": np.corrcoef(list(varying.values())).round(4).tolist()}
