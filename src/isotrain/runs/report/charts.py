"""Curves over steps, as SVG."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_MOST_POINTS = 1000
_SMOOTHED_POINTS = 60


@dataclass(frozen=True)
class Curve:
    points: Sequence[tuple[int, float]]
    colour: str
    restarts: Sequence[int]
    """The first step after each restart."""


def draw(curves: Sequence[Curve], *, smoothed: bool) -> str:
    # Avoid pyplot, which would choose a backend for the whole process.
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with rc_context({"svg.fonttype": "none", "font.size": 9, "text.usetex": False}):
        figure = Figure(figsize=(4.6, 2.6))
        axes = figure.add_axes((0.15, 0.17, 0.82, 0.78))
        for curve in reversed(curves):  # The first is drawn on top.
            points = np.array(curve.points, dtype=float)
            if smoothed and len(points) >= 2 * _SMOOTHED_POINTS:
                axes.plot(*_means(points, _MOST_POINTS).T, color=curve.colour, alpha=0.2, lw=0.8)
                points = _means(points, _SMOOTHED_POINTS)
            marker = "o" if len(points) <= 20 else ""
            axes.plot(*_means(points, _MOST_POINTS).T, color=curve.colour, marker=marker, ms=3)
            for step in curve.restarts:
                axes.axvline(step - 0.5, color=curve.colour, linestyle="--", lw=1)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return "<svg" + text.getvalue().partition("<svg")[2]


def _means(points: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    """Downsample to at most `most` points by averaging neighbours."""
    if len(points) <= most:
        return points
    return np.array([part.mean(axis=0) for part in np.array_split(points, most)])
