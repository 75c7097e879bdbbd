"""A report as plain text: one table per `at`, one row per site, and the findings."""

import math
from collections.abc import Sequence

from torch import Tensor

from pyhookext.record.record import REMARKS, Record
from pyhookext.reports.findings.finding import Finding
from pyhookext.statistics.distribution import Distributions
from pyhookext.text import printable, stdout_can_show

_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = " .:-=+*#@"
_BARS = 16
_HEADINGS = ("count", "mean", "std", "min", "max", "zeros", "nan", "inf")


def label(name: str) -> str:
    return name or "(model)"


def render(record: Record, findings: Sequence[Finding]) -> str:
    """The findings come last, where a long table leaves them on the screen."""
    sections = {at: record.at(at) for at in record.chosen.ats}
    parts = [_table(record, at, places) for at, places in sections.items() if places]
    shown = (record.sites[place] for places in sections.values() for place in places)
    if remarks := sorted({each for info in shown for each in info.remarks}):
        parts.append("\n".join(f"[{each}] {REMARKS[each]}." for each in remarks))
    if empty := [at for at, places in sections.items() if not places]:
        parts.append(f"Nothing seen at {printable(', '.join(empty))}.")
    return "\n\n".join([*parts, _findings(findings)])


def _findings(findings: Sequence[Finding]) -> str:
    lines = [printable(f"  {each.severity:<7}  {each}") for each in findings]
    return "\n".join(["Findings", *lines]) if lines else "No findings."


def _table(record: Record, at: str, places: list[int]) -> str:
    from rich.cells import cell_len

    rows = [[printable(at), "type", *_HEADINGS]]
    keys = (*_HEADINGS[:-1], "posinf", "neginf")
    for place, *figures in zip(
        places, *(record.figures[x][places].tolist() for x in keys), strict=True
    ):
        info = record.sites[place]
        name = printable(label(info.name)) + "".join(f" [{each}]" for each in sorted(info.remarks))
        rows.append([name, printable(record.layer_type(place)), *_cells(*figures)])
    pictures = _pictures(record, places)
    pictures.insert(0, "histogram (0.1% to 99.9%)" if any(pictures) else "")

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row, picture in zip(rows, pictures, strict=True):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        words = [cell + gap for cell, gap in zip(row[:2], gaps[:2], strict=True)]
        numbers = [gap + cell for cell, gap in zip(row[2:], gaps[2:], strict=True)]
        lines.append("  ".join([*words, *numbers, picture]).rstrip())
    return "\n".join(lines)


def _cells(count: int, *figures: float) -> list[str]:
    *reals, zeros, nan, posinf, neginf = figures
    return [
        f"{count:,}",
        *("-" if math.isnan(value) else f"{value:.4g}" for value in reals),
        f"{zeros / count:.1%}" if zeros and count else "-",
        *(f"{each:,}" if each else "-" for each in (nan, posinf + neginf)),
    ]


def _pictures(record: Record, places: list[int]) -> list[str]:
    if record.run.binning is None:
        return [""] * len(places)
    blocks = _BLOCKS if stdout_can_show(_BLOCKS) else _ASCII_BLOCKS

    def heights(values: Distributions) -> Tensor:
        """They go by the square root, so that tails show beside a peak."""
        counts = values.bars(values.bar_edges(_BARS))
        shares = (counts / counts.amax(1, keepdim=True)).nan_to_num(0)
        return (shares.sqrt() * (len(blocks) - 1)).ceil().long()

    rows = record.estimate(places, heights).tolist()
    return ["".join(blocks[height] for height in row).rstrip() for row in rows]
