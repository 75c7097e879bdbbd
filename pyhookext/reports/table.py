"""A report as plain text: what deserves a look, and then a table for each `at`."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.record.record import BLOCK_OUTPUT, REMARKS, Record
from pyhookext.record.rows import SiteRows, integers
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.printed.drawing import aligned, blocks, real, strip
from pyhookext.reports.printed.folding import Exceptions
from pyhookext.reports.printed.overview import advice, overview
from pyhookext.reports.roles import FEWEST_FOLDED, MOST_UNFOLDED, Role, roles
from pyhookext.statistics.distribution import Distributions
from pyhookext.statistics.figures import figures
from pyhookext.text import printable

_BARS, _DEPTHS = 16, 32
_HEADINGS = ("count", "mean", "std", "min", "max", "zeros", "nan", "inf")
_FOLDED = (
    "A row with * stands for repeated blocks, and those that are off follow it. "
    "print(report.table()) lists every site."
)


class _Row(NamedTuple):
    name: str
    layer_type: str
    # The sites that it adds up.
    places: list[int]
    picture: str = ""


def label(name: str) -> str:
    return name or "(model)"


def render(record: Record, findings: Sequence[Finding], fold: bool = True) -> str:
    sections = {at: record.at(at) for at in record.chosen.ats}
    parts = overview(record, findings, whole=not fold)
    shown = [place for places in sections.values() for place in places]
    deep = any(len(places) > MOST_UNFOLDED for places in sections.values())
    if deep:
        shown += (of_blocks := record.at(BLOCK_OUTPUT))
        sections = {BLOCK_OUTPUT: of_blocks, **sections} if of_blocks else sections
    grouped = roles(record, shown) if deep else []
    if fold and any(len(each.places) >= FEWEST_FOLDED for each in grouped):
        exceptions = Exceptions(record, findings)
        for at in (at for at, places in sections.items() if places):
            rows = [row for x in grouped if x.at == at for row in _folded(record, x, exceptions)]
            parts.append(_table(record, at, rows, "RMS by depth"))
        parts.append(_FOLDED)
    else:
        if BLOCK_OUTPUT in sections:
            by_depth = (x.places for x in grouped if x.at == BLOCK_OUTPUT)
            sections[BLOCK_OUTPUT] = [place for places in by_depth for place in places]
        parts += [_whole(record, at, places) for at, places in sections.items() if places]
    if remarks := sorted({each for place in shown for each in record.sites[place].remarks}):
        parts.append("\n".join(f"[{each}] {REMARKS[each]}." for each in remarks))
    if empty := [at for at, places in sections.items() if not places]:
        parts.append(f"Nothing seen at {printable(', '.join(empty))}.")
    return "\n\n".join([*parts, *advice(findings)])


def _whole(record: Record, at: str, places: list[int]) -> str:
    pairs = zip(places, _histograms(record, places), strict=True)
    rows = [_Row(label(record.sites[n].name), record.layer_type(n), [n], x) for n, x in pairs]
    return _table(record, at, rows, "histogram (0.1% to 99.9%)")


def _folded(record: Record, role: Role, exceptions: Exceptions) -> list[_Row]:
    def own(place: int, indent: str = "", reason: str = "") -> _Row:
        name = indent + label(record.sites[place].name)
        return _Row(name, record.layer_type(place), [place], reason)

    if len(role.places) < FEWEST_FOLDED:
        return [own(place) for place in role.places]
    reasons = exceptions.of(role)
    rest = [place for place in role.places if place not in reasons]
    rows = [own(place, "  " * bool(rest), f"<- {reason}") for place, reason in reasons.items()]
    if not rest:
        return rows
    # On a log scale of at least ten to one, so that a flat profile looks flat.
    picture = strip(record.figures["rms"][role.places].log10().tolist(), _DEPTHS, least_span=1)
    name = f"{role.pattern} ({len(rest):,}{f' of {len(role.places):,}' * bool(reasons)})"
    return [_Row(name, role.layer_type, rest, picture), *rows]


def _table(record: Record, at: str, rows: list[_Row], picture_heading: str) -> str:
    places = integers([place for row in rows for place in row.places])
    members = SiteRows(integers([len(row.places) for row in rows]), places, record.totals[places])
    totals = figures(moments.unpack(members.totals()))
    columns = (totals[key].tolist() for key in (*_HEADINGS[:-1], "posinf", "neginf"))
    pictured = any(row.picture for row in rows)
    lines = [[printable(at), "type", *_HEADINGS, picture_heading if pictured else ""]]
    for row, *numbers in zip(rows, *columns, strict=True):
        remarks = sorted({each for place in row.places for each in record.sites[place].remarks})
        name = printable(row.name) + "".join(f" [{each}]" for each in remarks)
        lines.append([name, printable(row.layer_type), *_cells(*numbers), printable(row.picture)])
    return "\n".join(aligned(lines, 2))


def _cells(count: int, *numbers: float) -> list[str]:
    *reals, zeros, nan, posinf, neginf = numbers
    return [
        f"{count:,}",
        *map(real, reals),
        f"{zeros / count:.1%}" if zeros and count else "-",
        *(f"{each:,}" if each else "-" for each in (nan, posinf + neginf)),
    ]


def _histograms(record: Record, places: list[int]) -> list[str]:
    if record.run.binning is None:
        return [""] * len(places)
    characters = blocks()

    def heights(values: Distributions) -> Tensor:
        """They go by the square root, so that tails show beside a peak."""
        counts = values.bars(values.bar_edges(_BARS))
        shares = (counts / counts.amax(1, keepdim=True)).nan_to_num(0)
        return (shares.sqrt() * (len(characters) - 1)).ceil().long()

    rows = record.estimate(places, heights).tolist()
    return ["".join(characters[height] for height in row).rstrip() for row in rows]
