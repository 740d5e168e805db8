"""Curves, laid out for the page's template to draw as SVG."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlm.analysis.runs import Run

AXES = {"step": "Steps", "tokens": "Tokens", "flops": "FLOPs", "minutes": "Minutes"}
WIDTH, HEIGHT = 400, 200  # Of the area inside the axes.
MAX_POINTS = 200

_TITLES = {
    "valid_score": "Held-out score",
    "valid_loss": "Held-out loss",
    "loss": "Training loss",
    "valid_accuracy": "Held-out accuracy",
    "tokens_per_s": "Tokens per second",
    "learning_rate": "Learning rate",
    "gradient_norm": "Gradient norm",
}
_FROM_ZERO = ("tokens_per_s", "learning_rate", "gradient_norm")


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""


class Curve(NamedTuple):
    run: int
    kind: str  # `training`, `measured` or `baseline`.
    points: list[Point]


@dataclasses.dataclass(frozen=True)
class Scale:
    """Maps values to a side of a chart."""

    low: float
    high: float
    size: int

    def __call__(self, value: float) -> float:
        return round(self.size * (value - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The positions and labels of a few round values.

        >>> Scale(0, 2500, size=100).ticks
        [(0.0, '0'), (40.0, '1k'), (80.0, '2k')]
        """
        least = (self.high - self.low) / 4.999
        unit = 10.0 ** math.floor(math.log10(least))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        counts = range(math.ceil(self.low / gap), math.floor(self.high / gap + 1e-9) + 1)
        return [(self(count * gap), compact(count * gap, digits=5)) for count in counts]


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    x: Scale
    y: Scale
    curves: list[Curve]


def compact(value: float, digits: int = 3) -> str:
    """Spells a number briefly, with an SI prefix.

    >>> [compact(value) for value in (0.0003, 12.345, 999_999, 2.5e13)]
    ['0.0003', '12.3', '1M', '25T']
    """
    value = float(f"{value:.{digits}g}")
    power = min(int(math.log10(max(abs(value), 1)) // 3), 8)
    return f"{value / 1_000**power:.{digits}g}{' kMGTPEZY'[power]}".strip()


def charts(runs: Sequence[Run], axis: str) -> list[Chart]:
    """A chart for each metric that some run has logged, against one of the `AXES`."""
    logged = {name for run in runs for line in run.lines for name in line}
    terms = {
        name: f"Held-out {term[1].replace('_', ' ')}"
        for name in sorted(logged)
        if (term := re.fullmatch(r"valid_(\w\w+_loss)", name))
    }
    titles = {name: title for name, title in (_TITLES | terms).items() if name in logged}
    return [_chart(runs, name, title, axis) for name, title in titles.items()]


def _chart(runs: Sequence[Run], name: str, title: str, axis: str) -> Chart:
    kind = "measured" if name.startswith("valid_") else "training"
    metrics = {"baseline": f"baseline_{name.removeprefix('valid_')}", kind: name}
    curves = [
        Curve(number, kind, points)
        for kind, metric in metrics.items()
        for number, run in enumerate(runs)
        if (points := _points(run, metric, axis))
    ]
    values = [point.y for curve in curves for point in curve.points]
    margin = 0.05 * ((max(values) - min(values)) or abs(values[0]) or 1)
    low = 0 if name in _FROM_ZERO else min(values) - margin
    furthest = max(run.latest(axis) or 0 for run in runs)
    return Chart(title, Scale(0, furthest or 1, WIDTH), Scale(low, max(values) + margin, HEIGHT), curves)


def _points(run: Run, name: str, axis: str) -> list[Point]:
    """Of a long run, the means of neighbouring lines."""
    found = np.array([(line[axis], line[name], line["step"]) for line in run.lines if name in line], float)
    parts = np.array_split(found, min(len(found), MAX_POINTS)) if len(found) else []
    means = (part.mean(axis=0).tolist() for part in parts)
    return [Point(x, y, f"{run.name}: {y:.4g} at step {step:,.0f}") for x, y, step in means]
