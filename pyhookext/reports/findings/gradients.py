"""Gradients that vanish or explode, from layer to layer or from step to step.

Both rules go by the L2 norm, which unlike the RMS does not fall as a layer gets wider.
"""

import math
import statistics
from collections.abc import Iterator

from pyhookext.hooks.sites import Site
from pyhookext.kernels import moments
from pyhookext.record.record import Record
from pyhookext.record.rows import integers
from pyhookext.reports.findings.columns import GRADIENT_ATS, Steps
from pyhookext.reports.findings.finding import Finding, found
from pyhookext.statistics.figures import figure

# Pretrained ResNet-50, DistilBERT and distilgpt2 stay between 0.005 and 10.
_VANISHING_RATIO = 1e-5
_EXPLODING_RATIO = 1e4
_GROWTH = 1e3
_WINDOW = 10


def changing_with_depth(record: Record) -> list[Finding]:
    """Compares each layer with the last, where the gradient enters."""
    places = _gradients(record)
    norms = dict(zip(places, _usual_norms(record, places), strict=True))
    flowing = [place for place, norm in norms.items() if 0 < norm < math.inf]
    # Taps are listed after the layers, wherever they are.
    last = next(reversed([*filter(record.layer_type, flowing)] or flowing), None)
    small, large = [], []
    for place, norm in norms.items():
        site = record.sites[place].site
        if norm == 0:
            predicate = "is exactly zero, so nothing learns through it."
            small.append(found("vanishing_gradient", "warning", site, 0, predicate))
        elif last is not None and not math.isnan(ratio := norm / norms[last]):
            name = record.sites[last].name
            comparison = f"its norm, {norm:.3g}, is {ratio:.3g} times that at {name!r}."
            if ratio < _VANISHING_RATIO:
                predicate = f"vanishes: {comparison}"
                small.append(found("vanishing_gradient", "warning", site, ratio, predicate))
            elif ratio > _EXPLODING_RATIO:
                predicate = f"explodes: {comparison}"
                large.append(found("exploding_gradient", "warning", site, ratio, predicate))
    # Among equals, the last layer is where the gradient stopped.
    small.reverse()
    return sorted(large, key=lambda x: -x.figure) + sorted(small, key=lambda x: x.figure)


def growing_in_time(record: Record) -> Iterator[Finding]:
    """Goes by the largest norm of each step, since one layer's may rise from nothing in peace."""
    places = _gradients(record)
    rows = record.history.select(integers(places))
    steps, columns = rows.keys.unique(return_inverse=True)
    norms = figure(moments.unpack(rows.values), "l2")
    largest = norms.new_zeros(len(steps)).scatter_reduce(0, columns, norms, "amax")
    steps, largest = steps[largest > 0], largest[largest > 0]
    series = largest.tolist()
    for place in range(1, len(series)):
        usual = statistics.median(series[: min(place, _WINDOW)])
        if series[place] >= _GROWTH * usual:
            step, peak = int(steps[place]), max(series[place:])
            site = record.sites[places[rows.sites[(norms * (rows.keys == step)).argmax()]]].site
            predicate = (
                f"explodes in step {step}: the largest gradient norm, {usual:.3g} in the first "
                f"steps, was {series[place]:.3g} here and peaked at {peak:.3g}."
            )
            yield found("exploding_gradient", "warning", site, peak / usual, predicate)
            return


def can_cancel(site: Site) -> bool:
    """A bias before a norm or a softmax has no effect, so its gradient is rightly nothing."""
    return site[1].startswith("param") and "bias" in site[0].rpartition(".")[2]


def _gradients(record: Record) -> list[int]:
    """Of one `at`, as the others would tell the same story."""
    finite = record.moments.finite.tolist()
    for at in GRADIENT_ATS:
        if places := [
            n for n in record.at(at) if finite[n] and not can_cancel(record.sites[n].site)
        ]:
            return places
    return []


def _usual_norms(record: Record, places: list[int]) -> list[float]:
    """The median of the latest steps that were wholly finite. NaN if there is none."""
    latest = Steps(record, places, lambda each: each.finite == moments.count_of(each), _WINDOW)
    medians = -(-latest["l2"]).nanmedian(1).values
    overall = record.figures["l2"].where(record.moments.finite == record.figures["count"], math.nan)
    return medians.where(record.history.lengths[places] > 0, overall[places]).tolist()
