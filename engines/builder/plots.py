"""Plots for self-contained reports."""

import base64
import io
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def plain(label: str) -> str:
    """Matplotlib reads dollars as mathematics, and hides a legend's entry that starts with an underscore."""
    return " " + label.replace("$", r"\$")


def png(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The table beside the plot has every label in full.
        figure.savefig(buffer, format="png", dpi=110, bbox_inches="tight")
    return data_url("png", buffer.getvalue())


def confusion(title: str, names: Sequence[str], counts: np.ndarray) -> str:
    """Rows are true and columns predicted. A detector's has one more of each than `names`: the background."""
    figure = Figure((4.4, 4.4))
    axes = figure.subplots()
    ticks = [*map(plain, names), "background"][: len(counts)]
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Greens", vmin=0, vmax=1)
    size = min(8, 160 / len(ticks))
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", size=size, c=colour)
    axes.set_xticks(range(len(ticks)), ticks, rotation=40, ha="right", size=size)
    axes.set_yticks(range(len(ticks)), ticks, size=size)
    axes.set(xlabel="Predicted", ylabel="True", title=title)
    return png(figure)
