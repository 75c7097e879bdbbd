"""What the page draws. Long series are cut to columns that each keep their largest value."""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyhookext.reports import plain
from pyhookext.reports.contents import Contents, Row, nonfinite_counts
from pyhookext.reports.findings.finding import Finding
from pyhookext.statistics.stats import bars

_BARS = 48
_TOP_CHANNELS = 5
# The columns of all sites together, so that 1,000 sites make a page of a few megabytes.
_COLUMN_BUDGET = 120_000
_FEWEST_COLUMNS, _MOST_COLUMNS = 50, 400


def page_data(contents: Contents, findings: Sequence[Finding]) -> dict[str, Any]:
    rows = list(contents.rows.values())
    limit = min(max(_COLUMN_BUDGET // max(len(rows), 1), _FEWEST_COLUMNS), _MOST_COLUMNS)
    none = torch.zeros(0, dtype=torch.int64, device="cpu")
    steps = torch.cat([none, *(row.history["step"] for row in rows)]).unique()
    groups = steps.split(math.ceil(len(steps) / limit)) if len(steps) else ()
    columns = [[int(group[0]), int(group[-1])] for group in groups]
    starts = steps.new_tensor([first for first, _ in columns])
    sites = [
        {
            **plain.site(row),
            "history": _history(row, starts),
            "bars": _bars(row),
            "octaves": _octaves(row),
            "channels": _channels(row, limit),
        }
        for row in rows
    ]
    return {**plain.overview(contents, findings), "columns": columns, "sites": sites}


def _history(row: Row, starts: Tensor) -> str:
    places = torch.searchsorted(starts, row.history["step"], right=True) - 1
    return _series(row.history, places, len(starts))


def _channels(row: Row, limit: int) -> dict[str, Any] | None:
    channels = row.channels
    if channels is None or not len(channels):
        return None
    width = math.ceil(len(channels) / limit)
    places = torch.arange(len(channels), device="cpu") // width
    peaks = channels.absmax.nan_to_num(0)
    top = peaks.topk(min(_TOP_CHANNELS, len(peaks)))
    return {
        "count": len(channels),
        "width": width,
        "series": _series(vars(channels), places, math.ceil(len(channels) / width)),
        "top": [*zip(top.indices.tolist(), top.values.tolist(), strict=True)],
        "median": float(peaks.median()),
        "dead": int(((channels.zeros == channels.count) & (channels.count > 0)).sum()),
    }


def _series(figures: dict[str, Tensor], places: Tensor, columns: int) -> str:
    """The series that page.js names in SERIES, as float32 in base64. -1 stands for no value."""
    nonfinite = nonfinite_counts(figures)
    zeros = figures["zeros"].double() / figures["count"]
    values = torch.stack([figures["rms"], figures["absmax"], zeros, nonfinite.double()])
    values = values.nan_to_num(-1).clamp(max=torch.finfo(torch.float32).max)
    pooled = values.new_full((len(values), columns), -1)
    pooled.scatter_reduce_(1, places.expand_as(values), values, "amax")
    packed = struct.pack(f"<{pooled.numel()}f", *pooled.flatten().tolist())
    return base64.b64encode(packed).decode()


def _bars(row: Row) -> dict[str, Any] | None:
    if row.record.statement.state.counters is None or not row.finite:
        return None
    low, high, counts = bars(row.stats, _BARS)
    return {"low": low, "high": high, "shares": _shares(counts, row.finite)}


def _octaves(row: Row) -> dict[str, Any] | None:
    """The share of the values whose magnitude lies in each power of two."""
    if row.distribution is None or not len(row.distribution.counts):
        return None
    sizes = row.distribution.magnitudes()
    exponents = (sizes.lows / 2 + sizes.highs / 2).frexp().exponent.long() - 1
    first = int(exponents.min())
    counts = (exponents - first).bincount(sizes.counts.double())
    return {"first": first, "shares": _shares(counts.tolist(), row.finite)}


def _shares(counts: list[float], total: int) -> list[float]:
    return [float(f"{count / total:.3g}") if math.isfinite(count) else 0 for count in counts]
