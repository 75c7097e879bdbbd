"""A report as plain text: one table per `at`, one row per site."""

import math
from collections.abc import Mapping

from pyhookext.statistics.stats import Stats, bars
from pyhookext.text import printable, stdout_can_show

_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = " .:-=+*#@"
_BARS = 16
_HEADINGS = ("count", "mean", "std", "min", "max", "zeros", "nan", "inf")


def render(sections: Mapping[str, Mapping[str, Stats]], kinds: Mapping[str, str]) -> str:
    tables = [_table(at, sites, kinds) for at, sites in sections.items() if sites]
    empty = [at for at, sites in sections.items() if not sites]
    return "\n\n".join([*tables, *([f"Nothing seen at {', '.join(empty)}."] if empty else [])])


def _table(at: str, sites: Mapping[str, Stats], kinds: Mapping[str, str]) -> str:
    from rich.cells import cell_len

    blocks = _BLOCKS if stdout_can_show(_BLOCKS) else _ASCII_BLOCKS
    rows = [[at, "type", *_HEADINGS]]
    pictures = ["histogram (0.1% to 99.9%)"]
    for name, stats in sites.items():
        rows.append([printable(name) or "(model)", printable(kinds.get(name, "")), *_cells(stats)])
        pictures.append(_picture(stats, blocks))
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
