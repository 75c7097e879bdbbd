"""Layers and channels that do too little, or too much."""

from collections.abc import Iterator

from pyhookext.reports.contents import Contents, Row
from pyhookext.reports.findings.finding import Finding, Severity, found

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


def dead(contents: Contents) -> Iterator[Finding]:
    for row in _activations(contents):
        if death := _death(row):
            share, since = death
            yield found("dead", "warning", row, share, f"is dead: {share:.1%} zeros{since}.")


def saturated(contents: Contents) -> Iterator[Finding]:
    rows = [row for row in _activations(contents) if row.at == "output" and row.layer_type]
    for row in rows:
        if row.layer_type in _RANGES and (share := _flat_share(row)) >= _SATURATED_SHARE:
            # A classifier that is sure of its answers saturates its last Sigmoid.
            final = row.layer_type == "Sigmoid" and row is rows[-1] and len(rows) > 1
            predicate = (
                f"is saturated: {'' if row.distribution else 'at least '}{share:.0%} of it lies at "
                f"the flat ends of the {row.layer_type}, where almost no gradient passes."
            )
            yield found("saturated", "note" if final else "warning", row, share, predicate)


def dead_units(contents: Contents) -> list[Finding]:
    findings = []
    for row in _activations(contents):
        channels = row.channels
        if channels is None or not len(channels) or _death(row):
            continue
        seen = int(channels.count.min())
        units = tuple((channels.zeros == channels.count).nonzero().flatten().tolist())
        if units and seen >= _FEWEST_PER_UNIT:
            share = len(units) / len(channels)
            worrying = share >= _WORRYING_SHARE and seen >= _WORRYING_VALUES
            severity: Severity = "warning" if worrying else "note"
            predicate = (
                f"has dead units: {len(units):,} of {len(channels):,} ({_listed(units)}) gave "
                f"nothing but zeros, in {seen:,} values each."
            )
            findings.append(found("dead_units", severity, row, share, predicate, units))
    return sorted(findings, key=lambda each: -each.figure)


def outlier_channels(contents: Contents) -> list[Finding]:
    findings = []
    for row in _activations(contents):
        if row.channels is None:
            continue
        peaks = row.channels.absmax.nan_to_num(0)
        live = peaks[peaks > 0]
        if len(live) < _FEWEST_CHANNELS:
            continue
        median = float(live.median())
        count = int((peaks >= _OUTLIER_RATIO * median).sum())
        # Where many channels stand out, none is an outlier.
        if 0 < count <= max(1, _MOST_OUTLIERS * len(live)):
            units, peak = tuple(peaks.topk(count).indices.tolist()), float(peaks.max())
            predicate = (
                f"has outliers in {_listed(units)}: channel {units[0]} peaks at {peak:.4g}, "
                f"{peak / median:,.0f} times the median channel's peak."
            )
            findings.append(found("outlier_channels", "note", row, peak / median, predicate, units))
    return sorted(findings, key=lambda each: -each.figure)


def _activations(contents: Contents) -> Iterator[Row]:
    """Each layer's main tensor. Its further ones are often masks, which may well be all zeros."""
    at = "output" if "output" in contents.sites.ats else "input"
    for row in contents.at(at):
        if row.is_float and row.finite and contents.sites.layer_of(row.name) == row.name:
            yield row


def _death(row: Row) -> tuple[float, str] | None:
    """The latest steps decide, as a layer may die late, or start from zero weights and wake up."""
    # What is left beside NaN says nothing either way.
    clean = row.history["nan"] == 0
    counts, zeros, steps = (row.history[key][clean] for key in ("count", "zeros", "step"))
    alive = (zeros < _DEAD_SHARE * counts.double()).nonzero()
    if len(alive):
        first = int(alive[-1]) + 1
        if len(steps) - first < _DEAD_STEPS:
            return None
        count, zero_count = int(counts[first:].sum()), int(zeros[first:].sum())
        since = f" since step {int(steps[first])}"
    elif len(steps) >= _DEAD_STEPS:
        count, zero_count = int(counts.sum()), int(zeros.sum())
        since = f" in every step kept, from step {int(steps[0])} on"
    else:
        count, zero_count, since = row.stats.count, row.stats.zeros, ""
    is_dead = count >= _FEWEST_VALUES and zero_count >= _DEAD_SHARE * count
    return (zero_count / count, since) if is_dead else None


def _flat_share(row: Row) -> float:
    (middle, half), stats = _RANGES[row.layer_type], row.stats
    # A Hardtanh may have limits of its own.
    if stats.min < middle - half or stats.max > middle + half or row.finite < _FEWEST_VALUES:
        return 0
    if (values := row.distribution) is None:
        # The least share that could give this mean square.
        square = (stats.rms**2 - 2 * middle * stats.mean + middle**2) / half**2
        return min((square - _FLAT_FROM**2) / (1 - _FLAT_FROM**2), 1)
    low, high = middle - _FLAT_FROM * half, middle + _FLAT_FROM * half
    steep = values.count_up_to(high) - values.count_up_to(low) + (low < 0) * values.zeros
    return 1 - steep / values.total


def _listed(channels: tuple[int, ...]) -> str:
    shown = ", ".join(map(str, channels[:4])) + (
        f" and {len(channels) - 4:,} more" * (len(channels) > 4)
    )
    return f"channel{'s' * (len(channels) > 1)} {shown}"
