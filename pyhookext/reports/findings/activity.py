"""Layers and channels that do too little, or too much."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.record.record import Record
from pyhookext.record.rows import SiteRows, integers
from pyhookext.reports.findings.columns import Steps, floats, has_fine_bins
from pyhookext.reports.findings.finding import Finding, Severity, found
from pyhookext.statistics.figures import figure

# Healthy ReLUs reach 96% zeros, late in a pretrained ResNet-50.
_DEAD_SHARE = 0.99
_DEAD_STEPS = 3
_FEWEST_VALUES = 16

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


def dead(record: Record) -> Iterator[Finding]:
    for place, (share, since) in _deaths(record).items():
        site = record.sites[place].site
        yield found("dead", "warning", site, share, f"is dead: {share:.1%} zeros{since}.")


def saturated(record: Record) -> Iterator[Finding]:
    places = [
        n for n in _activations(record) if record.sites[n].at == "output" and record.layer_type(n)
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


def _activations(record: Record) -> list[int]:
    """Each layer's main tensor. Its further ones are often masks, which may well be all zeros."""
    places = floats(record, "output" if "output" in record.chosen.ats else "input")
    names = ((place, record.sites[place].name) for place in places)
    return [place for place, name in names if record.chosen.layer_of(name) == name]


def _with_channels(record: Record) -> tuple[list[int], SiteRows]:
    widths = record.channels.lengths.tolist()
    places = [place for place in _activations(record) if widths[place]]
    return places, record.channels.select(integers(places))


def _deaths(record: Record) -> dict[int, tuple[float, str]]:
    """The latest steps decide, as a layer may die late, or start from zero weights and wake up."""
    places = _activations(record)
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
    deaths = {}
    for n in (is_dead & (zero_count >= _DEAD_SHARE * count)).nonzero()[:, 0].tolist():
        since = ""
        if lasting[n]:
            step = int(steps.numbers[n, first[n]])
            since = (
                f" since step {step}" if first[n] else f" in every step kept, from step {step} on"
            )
        deaths[places[n]] = float(zero_count[n] / count[n]), since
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
