"""What stands around the tables: incidents, findings, and the run as a whole."""

import math
from collections.abc import Sequence

from pyhookext.record.incident import Incident, incidents_of
from pyhookext.record.record import Record
from pyhookext.reports import curves, experts, windows
from pyhookext.reports.findings.finding import Finding, subject
from pyhookext.reports.printed.drawing import aligned, blocks, real, strip
from pyhookext.text import counted, printable

_WHOLE_INCIDENTS, _MOST_STEPS = 3, 6
_WIDTH = 32
_MOST_CURVES = 3
_PEAK_RATIO = 1.2
_MOST_LOADS = 4
_MOST_WINDOWS = 5


def overview(record: Record, findings: Sequence[Finding], whole: bool) -> list[str]:
    """Unless `whole`, later incidents are only counted."""
    incidents = incidents_of(record)
    sections = (
        _incidents(incidents, len(incidents) if whole else _WHOLE_INCIDENTS),
        _findings("Findings", [x for x in findings if not x.is_advice])
        or ["No findings."] * (not incidents),
        _curves(record),
        _loads(record),
        _drift(record),
    )
    return _paragraphs(*sections)


def advice(findings: Sequence[Finding]) -> list[str]:
    return _paragraphs(_findings("In a lower precision", [x for x in findings if x.is_advice]))


def _paragraphs(*sections: list[str]) -> list[str]:
    return ["\n".join(map(printable, lines)) for lines in sections if lines]


def _incidents(incidents: Sequence[Incident], most: int) -> list[str]:
    lines = [f"  {line}" for each in incidents[:most] for line in str(each).split("\n")]
    if rest := incidents[most:]:
        steps = list(dict.fromkeys(f"{each.step}" for each in rest))
        shown = (
            steps if len(steps) <= _MOST_STEPS else [*steps[: _MOST_STEPS - 1], "...", steps[-1]]
        )
        where = f"step{'s' * (len(steps) > 1)} {', '.join(shown)}"
        lines.append(f"  And {len(rest):,} more, in {where}. report.incidents has them all.")
    return ["Incidents", *lines] if lines else []


def _findings(heading: str, findings: Sequence[Finding]) -> list[str]:
    lines = [f"  {each.severity:<7}  {each}" for each in findings]
    return [heading, *lines] if lines else []


def _curves(record: Record) -> list[str]:
    rows = []
    for kind in (curves.losses(record), curves.learning_rates(record)):
        for label, steps, series in kind[:_MOST_CURVES]:
            values = series.tolist()
            first, last = (f"{values[n]:.4g} in step {int(steps[n]):,}" for n in (0, -1))
            if min(values) == max(values) and not series.isnan().any():
                rows.append([label, f"{values[0]:.4g}"])
                continue
            peak = int(series.nan_to_num(-math.inf).argmax())
            inner = values[peak] > _PEAK_RATIO * max(abs(values[0]), abs(values[-1]))
            middle = f"up to {values[peak]:.4g} in step {int(steps[peak]):,}, " if inner else ""
            rows.append([label, f"{strip(values, _WIDTH)}  {first}, {middle}{last}"])
        if len(kind) > _MOST_CURVES:
            rows.append(["", f"and {len(kind) - _MOST_CURVES:,} more, which the page shows"])
    return aligned(rows, 1) if rows else []


def _loads(record: Record) -> list[str]:
    loads = sorted(experts.loads(record), key=lambda x: -float(x.shares.max()) * len(x.shares))
    heights, rows = blocks(), []
    for name, shares, *_ in loads[:_MOST_LOADS]:
        idle = int((shares == 0).sum())
        text = f"expert {int(shares.argmax())} of {len(shares)} takes {float(shares.max()):.0%}"
        bars = (shares / shares.max() * (len(heights) - 1)).ceil().long().tolist()
        picture = "".join(heights[each] for each in bars) if len(bars) <= 2 * _WIDTH else ""
        rows.append([f"  {name}", picture, text + f", and {idle:,} got nothing" * (idle > 0)])
    which = f", in the {_MOST_LOADS} most uneven of {counted(len(loads), 'layer')}"
    return ["Experts' load" + which * (len(loads) > _MOST_LOADS), *aligned(rows, 2)] if rows else []


def _drift(record: Record) -> list[str]:
    """The site whose range changed most, from one part of a logged run to another."""
    parts, places = windows.joined_windows(record, _MOST_WINDOWS), record.at(record.chosen.ats[0])
    if not (parts and places):
        return []
    tables = [windows.quantiles(record, places, each) for each in parts]
    ranges = zip(*((each[:, -1] - each[:, 0]).tolist() for each in tables), strict=True)
    positive = ([x for x in each if x > 0] or [1] for each in ranges)
    changes = [max(each) / min(each) for each in positive]
    n = changes.index(max(changes))
    heading = f"{subject(*record.sites[places[n]].site)} moved most"
    rows = [[heading, *(f"{100 * each:g}%" for each in windows.QUANTILES), ""]]
    for part, table in zip(parts, tables, strict=True):
        steps = f"  steps {part[0].first:,} to {part[-1].last:,}"
        rows.append([steps, *(real(float(f"{x:.2g}")) for x in table[n].tolist()), ""])
    return aligned(rows, 1)
