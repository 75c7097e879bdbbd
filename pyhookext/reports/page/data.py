"""What the page draws. Long series are cut to columns that each keep their largest value."""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.kernels.binning import LogBins
from pyhookext.record.record import Record
from pyhookext.record.rows import SiteRows
from pyhookext.reports import json_format
from pyhookext.reports.findings.finding import Finding
from pyhookext.statistics.distribution import Distributions
from pyhookext.statistics.figures import figure

_BARS = 48
_TOP_CHANNELS = 5
# The columns of all sites together, so that 1,000 sites make a page of a few megabytes.
_COLUMN_BUDGET = 120_000
_FEWEST_COLUMNS, _MOST_COLUMNS = 50, 400
# The powers of two that the default bins tell apart.
_EXPONENTS = range(-127, 129)


def page_data(record: Record, findings: Sequence[Finding], other: Record | None) -> dict[str, Any]:
    head = json_format.head(record, findings)
    record = record.select(record.at(*record.chosen.ats))
    limit = min(max(_COLUMN_BUDGET // max(len(record.sites), 1), _FEWEST_COLUMNS), _MOST_COLUMNS)
    steps = torch.cat([x.history.keys for x in (record, other) if x]).unique()
    groups = steps.split(math.ceil(len(steps) / limit)) if len(steps) else ()
    columns = [[int(group[0]), int(group[-1])] for group in groups]
    starts = steps.new_tensor([first for first, _ in columns])
    places = torch.searchsorted(starts, record.history.keys.contiguous(), right=True) - 1
    parts: dict[str, Sequence[Any]] = {
        "history": list(map(_packed, _pooled(record.history, places, len(starts)))),
        "bars": _bars(record),
        "octaves": _octaves(record),
        "channels": _channels(record, limit),
    }
    sites = [
        {**site, **{key: each[place] for key, each in parts.items()}}
        for place, site in enumerate(json_format.site_figures(record))
    ]
    if other:
        places = torch.searchsorted(starts, other.history.keys.contiguous(), right=True) - 1
        pooled = _pooled(other.history, places, len(starts))
        for site in sites:
            if (place := other.index.get((site["name"], site["at"]))) is not None:
                site["other"] = _packed(pooled[place])
    return {**head, "columns": columns, "sites": sites}


def _channels(record: Record, limit: int) -> list[dict[str, Any] | None]:
    rows = record.channels
    widths = (rows.lengths + limit - 1) // limit
    pooled = _pooled(rows, rows.keys // widths[rows.sites], limit if len(rows.keys) else 0)
    described: list[dict[str, Any] | None] = [None] * len(widths)
    for place in widths.nonzero()[:, 0].tolist():
        channels, width = record.channels_of(place), int(widths[place])
        assert channels is not None
        peaks = channels.absmax.nan_to_num(0)
        top = peaks.topk(min(_TOP_CHANNELS, len(peaks)))
        described[place] = {
            "count": len(channels),
            "width": width,
            "series": _packed(pooled[place, :, : math.ceil(len(channels) / width)]),
            "top": [*zip(top.indices.tolist(), top.values.tolist(), strict=True)],
            "median": float(peaks.median()),
            "dead": int(((channels.zeros == channels.count) & (channels.count > 0)).sum()),
        }
    return described


def _pooled(rows: SiteRows, places: Tensor, columns: int) -> Tensor:
    """[site, series, column], for the series that page.js names in SERIES. -1 is no value."""
    each = moments.unpack(rows.values)
    count, cells = moments.count_of(each).double(), rows.sites * columns + places
    series = figure(each, "rms"), figure(each, "absmax"), each.zeros / count, count - each.finite
    pooled = count.new_full((len(series), len(rows.lengths) * columns), -1)
    for into, values in zip(pooled, series, strict=True):
        into.scatter_reduce_(0, cells, values.nan_to_num(-1), "amax")
    pooled = pooled.clamp(max=torch.finfo(torch.float32).max)
    return pooled.view(len(series), len(rows.lengths), columns).transpose(0, 1)


def _packed(values: Tensor) -> str:
    """As float32 in base64."""
    return base64.b64encode(struct.pack(f"<{values.numel()}f", *values.flatten().tolist())).decode()


def _bars(record: Record) -> list[dict[str, Any] | None]:
    if record.run.binning is None:
        return [None] * len(record.sites)

    def ends_and_shares(values: Distributions) -> Tensor:
        edges = values.bar_edges(_BARS)
        return torch.cat([edges[:, [0, -1]], values.bars(edges) / values.total], 1)

    rows = record.estimate(range(len(record.sites)), ends_and_shares).tolist()
    return [
        {"low": low, "high": high, "shares": _rounded(shares)} if math.isfinite(high) else None
        for low, high, *shares in rows
    ]


def _octaves(record: Record) -> list[dict[str, Any] | None]:
    """The share of the values whose magnitude lies in each power of two."""
    if not isinstance(record.run.binning, LogBins):
        return [None] * len(record.sites)
    powers = torch.tensor([2.0**n for n in _EXPONENTS[1:-1]], dtype=torch.float64, device="cpu")

    def shares(values: Distributions) -> Tensor:
        under = values.nonzero_up_to(powers, inclusive=False) - values.nonzero_up_to(-powers)
        ends = torch.cat([torch.zeros_like(values.min), under, values.nonzero], 1)
        return ends.diff() / values.total

    octaves: list[dict[str, Any] | None] = []
    for row in record.estimate(range(len(record.sites)), shares).tolist():
        used = [place for place, share in enumerate(row) if share > 0]
        inside = _rounded(row[used[0] : used[-1] + 1]) if used else []
        octaves.append({"first": _EXPONENTS[used[0]], "shares": inside} if used else None)
    return octaves


def _rounded(shares: list[float]) -> list[float]:
    return [float(f"{share:.3g}") if math.isfinite(share) else 0 for share in shares]
