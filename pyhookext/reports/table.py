"""A report as plain text: one table per `at`, one row per site, and the findings."""

import math
from collections.abc import Sequence

from pyhookext.reports.contents import Contents, Row, label
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.snapshot import REMARKS
from pyhookext.statistics.stats import Stats, bars
from pyhookext.text import printable, stdout_can_show

_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = " .:-=+*#@"
_BARS = 16
_HEADINGS = ("count", "mean", "std", "min", "max", "zeros", "nan", "inf")


def render(contents: Contents, findings: Sequence[Finding]) -> str:
    """The findings come last, where a long table leaves them on the screen."""
    sections = {at: list(contents.at(at)) for at in contents.sites.ats}
    parts = [_table(at, rows) for at, rows in sections.items() if rows]
    if remarks := sorted({each for row in contents.rows.values() for each in row.remarks}):
        parts.append("\n".join(f"[{each}] {REMARKS[each]}." for each in remarks))
    if empty := [at for at, rows in sections.items() if not rows]:
        parts.append(f"Nothing seen at {', '.join(empty)}.")
    return "\n\n".join([*parts, _findings(findings)])


def _findings(findings: Sequence[Finding]) -> str:
    lines = [f"  {each.severity:<7}  {printable(str(each))}" for each in findings]
    return "\n".join(["Findings", *lines]) if lines else "No findings."


def _table(at: str, sites: Sequence[Row]) -> str:
    from rich.cells import cell_len

    blocks = _BLOCKS if stdout_can_show(_BLOCKS) else _ASCII_BLOCKS
    rows = [[at, "type", *_HEADINGS]]
    pictures = ["histogram (0.1% to 99.9%)"]
    for site in sites:
        name = printable(label(site.name)) + "".join(f" [{each}]" for each in site.remarks)
        rows.append([name, printable(site.layer_type), *_cells(site.stats)])
        pictures.append(_picture(site.stats, blocks))
    if not any(pictures[1:]):
        pictures[0] = ""

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row, picture in zip(rows, pictures, strict=True):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        words = [cell + gap for cell, gap in zip(row[:2], gaps[:2], strict=True)]
        numbers = [gap + cell for cell, gap in zip(row[2:], gaps[2:], strict=True)]
        lines.append("  ".join([*words, *numbers, picture]).rstrip())
    return "\n".join(lines)


def _cells(stats: Stats) -> list[str]:
    reals = (stats.mean, stats.std, stats.min, stats.max)
    return [
        f"{stats.count:,}",
        *("-" if math.isnan(value) else f"{value:.4g}" for value in reals),
        f"{stats.zeros / stats.count:.1%}" if stats.zeros else "-",
        *(f"{count:,}" if count else "-" for count in (stats.nan, stats.posinf + stats.neginf)),
    ]


def _picture(stats: Stats, blocks: str) -> str:
    """Heights go by the square root, so that tails show beside a peak."""
    if stats.histogram is None or math.isnan(stats.min):
        return ""
    counts = bars(stats, _BARS).counts
    tallest = max(counts) or 1
    return "".join(blocks[math.ceil(math.sqrt(n / tallest) * (len(blocks) - 1))] for n in counts)
