"""Activations that keep rising."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.record.record import Record
from pyhookext.record.rows import integers
from pyhookext.reports.findings.columns import activations, has_weights
from pyhookext.reports.findings.finding import Finding, found
from pyhookext.statistics.figures import figure

# A history is read as this many levels, each the median of three steps. Growth that began late
# shows when only the latest steps are read.
_LEVELS, _LATEST, _FEWEST_STEPS = 12, 72, 8
# docs/findings.md has the measurements behind these.
_RISE, _RISE_OF_LAST_THIRD, _DIP = 8, 1.3, 0.9
# Layers that start small, or at zero, rightly grow by any factor until their values are near 1.
_LEAST_RMS, _USUAL_RMS = 2, 0.15
_PAST_PEERS, _PAST_ITSELF = 5, 20
# Once its gradient has fallen this far, the loss has no use for an output that is this large.
_NO_ERROR, _SURE_LOGITS = 1e-3, 20


def growth(record: Record) -> Iterator[Finding]:
    lengths = record.history.lengths.tolist()
    places = [place for place in activations(record) if lengths[place] >= _FEWEST_STEPS]
    if not places:
        return
    findings: dict[int, Finding] = {}
    # A Softmax or a Sigmoid may follow the logits.
    weighted = [n for n, x in enumerate(places) if has_weights(record, record.sites[x].name)]
    head = (weighted or [-1])[-1]
    for last in (None, _LATEST) if max(lengths) > _LATEST else (None,):
        levels, steps = _levels(record, places, "rms", last)
        rising = _rising(levels)
        finals = levels[:, -1].tolist()
        peers = _peers(record, places, finals) if rising else []
        for n, start in rising.items():
            final, base = finals[n], float(levels[n, start])
            past_itself = final >= _PAST_ITSELF * max(base, _USUAL_RMS)
            if not (past_itself or final >= _PAST_PEERS * peers[n]) or n in findings:
                continue
            fast = final >= 2 * float(levels[n, -1 - _LEVELS // 3]) and finals[head] >= _SURE_LOGITS
            if final <= 2 * finals[head] and _is_fitting(record, places[head], last, start, fast):
                continue
            since = int(steps[n, start])
            beside = f", beside {peers[n]:.3g} in its peers" * (final >= _PAST_PEERS * peers[n])
            predicate = (
                f"keeps growing: its RMS went from {base:.3g} in step {since} to {final:.3g}"
                f"{beside}. Try weight decay, a lower learning rate or a norm here, as on the "
                "queries and keys of attention."
            )
            site = record.sites[places[n]].site
            findings[n] = found("growth", "warning", site, final / base, predicate, step=since)
    yield from (findings[n] for n in sorted(findings))


def _levels(record: Record, places: list[int], name: str, last: int | None) -> tuple[Tensor, ...]:
    """[site, level] of a figure, and the step at which each level begins."""
    history, sites = record.history, integers(places)
    lengths = history.lengths[sites].clamp(max=last or 2**62)[:, None]
    shares = torch.linspace(0, 1, 3 * _LEVELS, dtype=torch.float64, device="cpu")
    rows = history.ends[sites, None] - lengths + (shares * (lengths - 1)).round().long()
    values = figure(moments.unpack(history.values[rows]), name).view(-1, _LEVELS, 3)
    return values.median(2).values, history.keys[rows[:, ::3]]


def _rising(levels: Tensor) -> dict[int, int]:
    """The rows that rise to their end, by more than one jump, and the level at which each began."""
    logs = levels.log()
    gains, order = logs.diff(dim=1), torch.arange(_LEVELS, device="cpu")
    broken = ~(gains >= math.log(_DIP)) | gains.isinf()
    within = order >= (broken * order[1:]).amax(1, keepdim=True)
    lowest = logs.where(within, math.inf).amin(1, keepdim=True)
    # The last level that is as good as the lowest.
    start = ((within & (logs <= lowest - math.log(_DIP))) * order).amax(1)
    rise = logs[:, -1] - lowest[:, 0]
    rows = (
        (levels[:, -1] >= _LEAST_RMS)
        & (rise >= math.log(_RISE))
        & (gains.where(within[:, :-1], 0).amax(1) <= rise / 2)
        & (levels[:, -1] >= _RISE_OF_LAST_THIRD * levels[:, -1 - _LEVELS // 3])
    ).nonzero()[:, 0]
    return dict(zip(rows.tolist(), start[rows].tolist(), strict=True))


def _peers(record: Record, places: list[int], levels: list[float]) -> list[float]:
    """The usual level of the same layer in the other blocks, or else that of all layers."""
    roles = [re.sub(r"\d+(?=\.)", "*", record.sites[place].name) for place in places]
    by_role: dict[str, list[float]] = defaultdict(list)
    for role, level in zip(roles, levels, strict=True):
        by_role[role] += [level] if math.isfinite(level) else []
    overall = statistics.median_low(filter(math.isfinite, levels))
    usual = {role: statistics.median_low(x) for role, x in by_role.items() if len(x) > 1}
    return [usual.get(role, overall) for role in roles]


def _is_fitting(record: Record, final: int, last: int | None, start: int, fast: bool) -> bool:
    """Whether the loss wants the large output: logits that get surer, or targets that are large."""
    place = record.index.get((record.sites[final].name, "grad_output"))
    if place is None or not record.history.lengths[place]:
        return False
    (errors,), _ = _levels(record, [place], "l1", last)
    is_content = errors[-1] < _NO_ERROR * errors[start]
    return bool(errors[-1] <= errors[start]) and not (fast and is_content)
