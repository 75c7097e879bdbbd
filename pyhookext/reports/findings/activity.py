"""Layers and channels that do too little, or too much."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.record.record import Record
from pyhookext.record.rows import SiteRows, integers
from pyhookext.reports.findings.columns import Steps, activations, has_fine_bins, has_weights
from pyhookext.reports.findings.finding import Finding, Severity, found
from pyhookext.statistics.figures import figure

# Healthy ReLUs reach 96% zeros, late in a pretrained ResNet-50.
_DEAD_SHARE = 0.99
_DEAD_STEPS = 3
_FEWEST_VALUES = 16
# Short of that, the non-zero values must have fallen to this share, by this factor at once.
_LIVE_SHARE, _LIVE_FALL = 0.2, 3
# Weights that start at zero wake one layer in each step, and none in a warm-up's first.
WAKING_STEPS = 6

# The middle and half width of each range. Past 31/32 of it, the slope is 6% of its peak at most.
_RANGES = {"Tanh": (0, 1), "Hardtanh": (0, 1), "Sigmoid": (0.5, 0.5), "Hardsigmoid": (0.5, 0.5)}
_FLAT_FROM = 31 / 32
_SATURATED_SHARE = 0.5

# With fewer values, a live unit is too often zero by chance.
_FEWEST_PER_UNIT = 64
# On a few images, half the channels of a healthy late layer stay silent too.
_WORRYING_SHARE, _WORRYING_VALUES = 0.5, 1000

_OUTLIER_RATIO = 20
_MOST_OUTLIERS = 0.1
_FEWEST_CHANNELS = 4


class _Death(NamedTuple):
    share: float
    # None if the history is too short to tell.
    step: int | None
    detail: str


def dead(record: Record) -> list[Finding]:
    """A layer that only hands on the zeros of the one before it goes with that one."""
    deaths, chains = _deaths(record), list[list[Finding]]()
    previous: _Death | None = None
    for place in activations(record) if deaths else ():
        if death := deaths.get(place):
            kind, site = record.layer_type(place), record.sites[place].site
            fix = (
                "Its inputs are negative: look for a bias or an update that pushed them there, and "
                "try a lower learning rate or a leaky activation."
                if "ReLU" in kind
                else "Look at its weights and at what it is given."
            )
            predicate = f"is dead: {death.share:.1%} zeros{death.detail}. {fix}"
            finding = found("dead", "warning", site, death.share, predicate, step=death.step)
            if not (previous and previous.step == death.step and "ReLU" not in kind):
                chains.append([])
            chains[-1].append(finding)
        previous = death
    return [first.also_at(rest) for first, *rest in chains]


def saturated(record: Record) -> Iterator[Finding]:
    places = [
        n for n in activations(record) if record.sites[n].at == "output" and record.layer_type(n)
    ]
    shares: dict[int, float] = {}
    for kind, (middle, half) in _RANGES.items():
        some = [place for place in places if record.layer_type(place) == kind]
        shares.update(zip(some, _flat_shares(record, some, middle, half).tolist(), strict=True))
    for place, share in sorted(shares.items()):
        if share >= _SATURATED_SHARE:
            kind, site = record.layer_type(place), record.sites[place].site
            # A classifier that is sure of its answers saturates its last Sigmoid.
            final = kind == "Sigmoid" and place == places[-1] and len(places) > 1
            predicate = (
                f"is saturated: {'' if has_fine_bins(record) else 'at least '}{share:.0%} of it "
                f"lies at the flat ends of the {kind}, where almost no gradient passes."
            )
            yield found("saturated", "note" if final else "warning", site, share, predicate)


def dead_units(record: Record) -> list[Finding]:
    places, rows = _with_channels(record)
    if not places:
        return []
    channels, deaths = moments.unpack(rows.values), _deaths(record)
    counts = moments.count_of(channels)
    silent = rows.where(channels.zeros == counts)
    fewest = rows.padded(counts, torch.iinfo(torch.int64).max).amin(1)
    findings = []
    for n in ((silent.lengths > 0) & (fewest >= _FEWEST_PER_UNIT)).nonzero()[:, 0].tolist():
        if places[n] not in deaths:
            units, seen, width = (
                tuple(silent.of(n)[0].tolist()),
                int(fewest[n]),
                int(rows.lengths[n]),
            )
            share, site = len(units) / width, record.sites[places[n]].site
            worrying = share >= _WORRYING_SHARE and seen >= _WORRYING_VALUES
            severity: Severity = "warning" if worrying else "note"
            predicate = (
                f"has dead units: {len(units):,} of {width:,} ({_listed(units)}) gave "
                f"nothing but zeros, in {seen:,} values each."
            )
            findings.append(found("dead_units", severity, site, share, predicate, units))
    return sorted(findings, key=lambda each: -each.figure)


def outlier_channels(record: Record) -> list[Finding]:
    places, rows = _with_channels(record)
    peaks = rows.padded(figure(moments.unpack(rows.values), "absmax").nan_to_num(0), 0)
    live, medians = (peaks > 0).sum(1), peaks.where(peaks > 0, torch.nan).nanmedian(1).values
    counts = (peaks >= _OUTLIER_RATIO * medians[:, None]).sum(1)
    # Where many channels stand out, none is an outlier.
    few = (counts > 0) & (counts <= (_MOST_OUTLIERS * live).clamp(min=1))
    findings = []
    for n in (few & (live >= _FEWEST_CHANNELS)).nonzero()[:, 0].tolist():
        units, peak = tuple(peaks[n].topk(int(counts[n])).indices.tolist()), float(peaks[n].max())
        ratio, site = peak / float(medians[n]), record.sites[places[n]].site
        predicate = (
            f"has outliers in {_listed(units)}: channel {units[0]} peaks at {peak:.4g}, "
            f"{ratio:,.0f} times the median channel's peak."
        )
        findings.append(found("outlier_channels", "note", site, ratio, predicate, units))
    return sorted(findings, key=lambda each: -each.figure)


def starts_at_zero(record: Record) -> bool:
    """Whether a layer with weights gave only zeros at first. Without its values, it may have."""
    places = activations(record)
    values = Steps(record, places)["absmax"][:, 0].where(
        record.history.lengths[places] > 0, record.figures["absmax"][places]
    )
    silent = (values == 0).nonzero()[:, 0].tolist()
    return not places or any(has_weights(record, record.sites[places[n]].name) for n in silent)


def _with_channels(record: Record) -> tuple[list[int], SiteRows]:
    widths = record.channels.lengths.tolist()
    places = [place for place in activations(record) if widths[place]]
    return places, record.channels.select(integers(places))


def _deaths(record: Record) -> dict[int, _Death]:
    """The latest steps decide, as a layer may die late, or start from zero weights and wake up."""
    places = activations(record)
    # What is left beside NaN says nothing either way.
    steps = Steps(record, places, lambda each: each.nan == 0)
    counts, zeros = steps["count"], steps["zeros"]
    columns = torch.arange(counts.size(1), device="cpu")
    first = ((zeros < _DEAD_SHARE * counts) * (columns + 1)).amax(1)
    lasting = steps.lengths - first >= _DEAD_STEPS
    count, zero_count = (
        (each * (columns >= first[:, None])).nansum(1).where(lasting, record.figures[name][places])
        for each, name in ((counts, "count"), (zeros, "zeros"))
    )
    is_dead = (lasting | (first == 0)) & (count >= _FEWEST_VALUES)
    deaths, waking = _jumps(places, steps, 1 - zeros / counts, counts), set()
    for n in (is_dead & (zero_count >= _DEAD_SHARE * count)).nonzero()[:, 0].tolist():
        name, share = record.sites[places[n]].name, float(zero_count[n] / count[n])
        at_zero = has_weights(record, name) and places[n - 1] not in deaths and share == 1
        if (at_zero or n - 1 in waking) and not first[n] and steps.lengths[n] <= WAKING_STEPS:
            waking.add(n)
        elif lasting[n]:
            step = int(steps.numbers[n, first[n]])
            since = f"since step {step}" if first[n] else f"in every step kept, from step {step} on"
            deaths[places[n]] = _Death(share, step, f" {since}")
        else:
            deaths[places[n]] = _Death(share, None, "")
    return deaths


def _jumps(places: list[int], steps: Steps, live: Tensor, counts: Tensor) -> dict[int, _Death]:
    """Layers that lost most of their units at once. Sound ones get sparse too, but by degrees."""
    columns = torch.arange(live.size(1), device="cpu")
    first = ((live > _LIVE_SHARE) * (columns + 1)).amax(1)
    deaths = {}
    for n in ((first >= _DEAD_STEPS) & (steps.lengths - first >= _DEAD_STEPS)).nonzero()[:, 0]:
        start, end = int(first[n]), int(steps.lengths[n])
        # Under momentum, units go on dying for a few steps.
        before = float(live[n, max(0, start - 5) : start].median())
        soon, since = (float(live[n, start:stop].median()) for stop in (start + 5, end))
        earlier = float(live[n, max(0, start - 10) : max(1, start - 5)].median())
        settled = earlier <= 1.25 * before and counts[n, start:end].sum() >= 16 * _FEWEST_VALUES
        if settled and before >= _LIVE_FALL * max(soon, since):
            step = int(steps.numbers[n, start])
            detail = f" since step {step}, up from {1 - before:.0%}"
            deaths[places[n]] = _Death(1 - since, step, detail)
    return deaths


def _flat_shares(record: Record, places: list[int], middle: float, half: float) -> Tensor:
    low, high = middle - _FLAT_FROM * half, middle + _FLAT_FROM * half
    least, most, mean, rms = (record.figures[x][places] for x in ("min", "max", "mean", "rms"))
    if has_fine_bins(record):
        shares = (
            1
            - record.estimate(
                places, lambda x: (x.nonzero_between(low, high) + (low < 0) * x.zeros) / x.total
            ).flatten()
        )
    else:
        # The least share that could give this mean square.
        square = (rms**2 - 2 * middle * mean + middle**2) / half**2
        shares = ((square - _FLAT_FROM**2) / (1 - _FLAT_FROM**2)).clamp(max=1)
    # A Hardtanh may have limits of its own.
    usual = (least >= middle - half) & (most <= middle + half)
    return shares * (usual & (record.moments.finite[places] >= _FEWEST_VALUES))


def _listed(channels: tuple[int, ...]) -> str:
    shown = ", ".join(map(str, channels[:4])) + (
        f" and {len(channels) - 4:,} more" * (len(channels) > 4)
    )
    return f"channel{'s' * (len(channels) > 1)} {shown}"
