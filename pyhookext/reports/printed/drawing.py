"""Columns and small charts in characters."""

import math
from collections.abc import Sequence

from pyhookext.text import stdout_can_show

_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = " .:-=+*#@"


def blocks() -> str:
    """From empty to full."""
    return _BLOCKS if stdout_can_show(_BLOCKS) else _ASCII_BLOCKS


def strip(values: Sequence[float], width: int, least_span: float = 0) -> str:
    """A character stands for the largest of its values, and "!" for any NaN among them."""
    size, heights = math.ceil(len(values) / width), blocks()[1:]
    parts = (values[start : start + size] for start in range(0, len(values), size))
    peaks = [math.nan if any(map(math.isnan, part)) else max(part) for part in parts]
    finite = [each / 2 for each in peaks if math.isfinite(each)] or [0]
    low = min(finite)
    span = max(max(finite) - low, least_span / 2) or 1

    def character(peak: float) -> str:
        if not math.isfinite(peak):
            return " " if peak < 0 else "!"
        return heights[round((peak / 2 - low) / span * (len(heights) - 1))]

    return "".join(map(character, peaks))


def aligned(rows: Sequence[Sequence[str]], words: int) -> list[str]:
    """The first `words` columns and the last are flush left, and the others flush right."""
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        gaps = ((x, " " * (width - cell_len(x))) for x, width in zip(cells, widths, strict=False))
        padded = (x + gap if n < words else gap + x for n, (x, gap) in enumerate(gaps))
        lines.append("  ".join([*padded, last]).rstrip())
    return lines


def real(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.4g}"
