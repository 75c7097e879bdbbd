"""Gradients that vanish or explode, from layer to layer or from step to step.

Both rules go by the L2 norm, which unlike the RMS does not fall as a layer gets wider.
"""

import math
import statistics
from collections.abc import Iterator

import torch

from pyhookext.reports.contents import GRADIENT_ATS, Contents, Row, nonfinite_counts
from pyhookext.reports.findings.finding import Finding, found

# Pretrained ResNet-50, DistilBERT and distilgpt2 stay between 0.005 and 10.
_VANISHING_RATIO = 1e-5
_EXPLODING_RATIO = 1e4
_GROWTH = 1e3
_WINDOW = 10


def changing_with_depth(contents: Contents) -> list[Finding]:
    """Compares each layer with the last, where the gradient enters."""
    norms = {row: _usual_norm(row) for row in _gradients(contents)}
    flowing = [row for row, norm in norms.items() if 0 < norm < math.inf]
    # Taps are listed after the layers, wherever they are.
    last = next(reversed([row for row in flowing if row.layer_type] or flowing), None)
    small, large = [], []
    for row, norm in norms.items():
        if norm == 0:
            predicate = "is exactly zero, so nothing learns through it."
            small.append(found("vanishing_gradient", "warning", row, 0, predicate))
        elif last and not math.isnan(ratio := norm / norms[last]):
            comparison = f"its norm, {norm:.3g}, is {ratio:.3g} times that at {last.name!r}."
            if ratio < _VANISHING_RATIO:
                predicate = f"vanishes: {comparison}"
                small.append(found("vanishing_gradient", "warning", row, ratio, predicate))
            elif ratio > _EXPLODING_RATIO:
                predicate = f"explodes: {comparison}"
                large.append(found("exploding_gradient", "warning", row, ratio, predicate))
    # Among equals, the last layer is where the gradient stopped.
    small.reverse()
    return sorted(large, key=lambda x: -x.figure) + sorted(small, key=lambda x: x.figure)


def growing_in_time(contents: Contents) -> Iterator[Finding]:
    """Goes by the largest norm of each step, since one layer's may rise from nothing in peace."""
    rows = _gradients(contents)
    if not rows:
        return
    steps, places = torch.cat([row.history["step"] for row in rows]).unique(return_inverse=True)
    norms = torch.cat([row.history["l2"] for row in rows])
    largest = norms.new_zeros(len(steps)).scatter_reduce(0, places, norms, "amax")
    steps, largest = steps[largest > 0], largest[largest > 0]
    series = largest.tolist()
    for place in range(1, len(series)):
        usual = statistics.median(series[: min(place, _WINDOW)])
        if series[place] >= _GROWTH * usual:
            step, peak = int(steps[place]), max(series[place:])
            row = max(rows, key=lambda x: float(x.history["l2"][x.history["step"] == step].sum()))
            predicate = (
                f"explodes in step {step}: the largest gradient norm, {usual:.3g} in the first "
                f"steps, was {series[place]:.3g} here and peaked at {peak:.3g}."
            )
            yield found("exploding_gradient", "warning", row, peak / usual, predicate)
            return


def can_cancel(row: Row) -> bool:
    """A bias before a norm or a softmax has no effect, so its gradient is rightly nothing."""
    return row.at.startswith("param") and "bias" in row.name.rpartition(".")[2]


def _gradients(contents: Contents) -> list[Row]:
    """Of one `at`, as the others would tell the same story."""
    for at in GRADIENT_ATS:
        if rows := [row for row in contents.at(at) if row.finite and not can_cancel(row)]:
            return rows
    return []


def _usual_norm(row: Row) -> float:
    """The median of the latest steps that were wholly finite. NaN if there is none."""
    history = row.history
    if not len(history["step"]):
        return row.stats.l2 if row.finite == row.stats.count else math.nan
    clean = nonfinite_counts(history) == 0
    latest = history["l2"][clean][-_WINDOW:].tolist()
    return float(statistics.median_high(latest)) if latest else math.nan
