"""Reads a record for faults. Each rule yields its findings with the most telling first."""

from pyhookext.record.record import Record
from pyhookext.reports.findings import (
    activity,
    gaps,
    gradients,
    growth,
    nonfinite,
    optimizer,
    precision,
    presence,
    spikes,
)
from pyhookext.reports.findings.causes import without_consequences
from pyhookext.reports.findings.columns import GRADIENT_ATS
from pyhookext.reports.findings.finding import Finding

_RULES = (
    nonfinite.nonfinite,
    optimizer.audited,
    gaps.no_gradient,
    gaps.stopped_firing,
    spikes.spikes,
    growth.growth,
    activity.dead,
    activity.saturated,
    activity.dead_units,
    gradients.growing_in_time,
    gradients.changing_with_depth,
    precision.overflow,
    precision.underflow,
    activity.outlier_channels,
    presence.never_fired,
)
_SEVERITIES = ("error", "warning", "note")
# These stay in their layer or their step, so a second one is news. The others spread.
_LOCAL_KINDS = ("dead", "saturated", "dead_units", "spike")
_LOCAL_LIMIT = 3


def find(record: Record) -> tuple[Finding, ...]:
    groups: dict[tuple[str, str, bool], list[Finding]] = {}
    for each in without_consequences([each for rule in _RULES for each in rule(record)]):
        backward = each.at in GRADIENT_ATS and each.kind not in ("nonfinite", "spike")
        groups.setdefault((each.kind, each.severity, backward), []).append(each)
    listed = []
    for (kind, severity, _), group in groups.items():
        limit = _LOCAL_LIMIT if kind in _LOCAL_KINDS and severity != "note" else 1
        *first, last = group[:limit]
        listed += [*first, last.also_at(group[limit:])]
    return tuple(sorted(listed, key=lambda x: (_SEVERITIES.index(x.severity), x.is_advice)))
