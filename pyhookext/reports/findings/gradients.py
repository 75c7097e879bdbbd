"""Gradients that vanish or explode, from layer to layer or from step to step.

Both rules go by the L2 norm, which unlike the RMS does not fall as a layer gets wider.
"""

import itertools
import math
import statistics
from collections.abc import Iterator

from pyhookext.hooks.sites import Site
from pyhookext.kernels import moments
from pyhookext.record.record import Record
from pyhookext.reports.findings.activity import WAKING_STEPS, starts_at_zero
from pyhookext.reports.findings.columns import GRADIENT_ATS, Steps, in_execution_order, over_sites
from pyhookext.reports.findings.finding import Finding, found

# Pretrained ResNet-50, DistilBERT and distilgpt2 stay between 0.005 and 10.
_VANISHING_RATIO = 1e-5
_EXPLODING_RATIO = 1e4
# A gradient that falls by this much in one layer has met a scale that is meant to be small.
_DELIBERATE_FALL = 1e3
_GROWTH = 1e3
_WINDOW = 10


def changing_with_depth(record: Record) -> list[Finding]:
    """Compares each layer with the last, where the gradient enters."""
    sites = in_execution_order(record, (record.sites[n].site for n in _gradients(record)))
    places = [record.index[site] for site in reversed(sites)]
    norms = dict(zip(places, _usual_norms(record, places), strict=True))
    flowing = [place for place, norm in norms.items() if 0 < norm < math.inf]
    # A tap may be anywhere.
    last = next(reversed([*filter(record.layer_type, flowing)] or flowing), None)
    small = _without_gradient(record, [place for place, norm in norms.items() if norm == 0], last)
    if last is None:
        return small

    def compared(place: int, kind: str, verb: str, fix: str) -> Finding:
        ratio, site = norms[place] / norms[last], record.sites[place].site
        predicate = (
            f"{verb}: its norm, {norms[place]:.3g}, is {ratio:.3g} times that at "
            f"{record.sites[last].name!r}. {fix}"
        )
        return found(kind, "warning", site, ratio, predicate)

    # Where it reaches an earlier layer, it is small only in a branch, as behind a layer scale.
    faded = list(itertools.takewhile(lambda n: norms[n] < _VANISHING_RATIO * norms[last], flowing))
    falls = (norms[b] / norms[a] for a, b in itertools.pairwise(flowing[: len(faded) + 1]))
    fix = "Check the initialisation, or add norms or residual connections."
    if faded and norms[faded[0]] / norms[last] * max(falls) < 1 / _DELIBERATE_FALL:
        small += [compared(n, "vanishing_gradient", "vanishes", fix) for n in reversed(faded)]
    grown = (n for n in flowing if norms[n] > _EXPLODING_RATIO * norms[last])
    large = [compared(n, "exploding_gradient", "explodes", fix) for n in grown]
    return sorted(large, key=lambda x: -x.figure) + sorted(small, key=lambda x: x.figure)


def _without_gradient(record: Record, places: list[int], last: int | None) -> list[Finding]:
    """The last layer leads, as the gradient stopped there."""
    if not places or (last is None and record.figures["l2"][places[-1]] > 0):
        return []  # The loss itself has reached its minimum, as a hinge loss can.
    # Behind weights that start at zero, it is zero until they have moved.
    rising = record.figures["l2"] > 0
    young = record.history.lengths <= WAKING_STEPS
    excused = (young & (rising | starts_at_zero(record))).tolist()
    predicate = "is exactly zero, so nothing learns through it."
    sites = (record.sites[place].site for place in reversed(places) if not excused[place])
    return [found("vanishing_gradient", "warning", site, 0, predicate) for site in sites]


def growing_in_time(record: Record) -> Iterator[Finding]:
    """Goes by the largest norm of each step, since one layer's may rise from nothing in peace."""
    places = _gradients(record)
    steps, largest = over_sites(record, places, "l2", "amax")
    steps, series = steps[largest > 0], largest[largest > 0].tolist()
    # What falls back is a spike, or the rare mistake of a model that has converged.
    latest = statistics.median_high(series[-_WINDOW // 2 :] or [0])
    for place in range(1, len(series)):
        usual = statistics.median(series[: min(place, _WINDOW)])
        if min(series[place], latest) >= _GROWTH * usual:
            step, peak, each = int(steps[place]), max(series[place:]), Steps(record, places)
            highest = each["l2"].nan_to_num(0).where(each.numbers == step, 0).amax(1).argmax()
            predicate = (
                f"explodes in step {step}: the largest gradient norm, {usual:.3g} in the first "
                f"steps, was {series[place]:.3g} here and peaked at {peak:.3g}."
            )
            site = record.sites[places[highest]].site
            yield found("exploding_gradient", "warning", site, peak / usual, predicate, step=step)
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
