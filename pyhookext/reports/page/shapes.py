"""How each site's values are spread: by value, by magnitude, by channel and over the run."""

import math
from typing import Any

import torch
from torch import Tensor

from pyhookext.kernels.binning import LogBins
from pyhookext.record.record import Record
from pyhookext.reports import windows
from pyhookext.reports.page import packing, series
from pyhookext.statistics.distribution import Distributions

_TOP_CHANNELS = 5
_FEWEST_COLUMNS, _MOST_COLUMNS = 4, 400
_MOST_WINDOWS = 60
# The powers of two that the default bins tell apart.
_EXPONENTS = range(-127, 129)


def bars(record: Record, count: int) -> dict[str, Any] | None:
    if record.run.binning is None or not record.sites:
        return None

    def ends_and_shares(values: Distributions) -> Tensor:
        edges = values.bar_edges(count)
        return torch.cat([edges[:, [0, -1]], values.bars(edges) / values.total], 1)

    rows = record.estimate(range(len(record.sites)), ends_and_shares)
    return {"ends": packing.doubles(rows[:, :2]), "shares": packing.shares(rows[:, 2:])}


def octaves(record: Record) -> dict[str, Any] | None:
    """The share of the values in each power of two, from the first that holds any to the last."""
    if not (isinstance(record.run.binning, LogBins) and record.sites):
        return None
    powers = torch.tensor([2.0**n for n in _EXPONENTS[1:-1]], dtype=torch.float64, device="cpu")

    def shares(values: Distributions) -> Tensor:
        under = values.nonzero_up_to(powers, inclusive=False) - values.nonzero_up_to(-powers)
        ends = torch.cat([torch.zeros_like(values.min), under, values.nonzero], 1)
        return ends.diff() / values.total

    rows = record.estimate(range(len(record.sites)), shares)
    used = rows > 0
    begun = used.cumsum(1) > 0
    inside = begun & (used.flip(1).cumsum(1) > 0).flip(1)
    return {
        "firsts": ((~begun).sum(1) + _EXPONENTS[0]).tolist(),
        "lengths": inside.sum(1).tolist(),
        "shares": packing.shares(rows[inside]),
    }


def channels(record: Record, masks: Tensor, size: float) -> dict[int, dict[str, Any]]:
    """By the site's place. The series take about `size` bytes."""
    rows = record.channels
    if not (places := rows.lengths.nonzero()[:, 0].tolist()):
        return {}
    limit = min(max(int(size / series.COLUMN_BYTES / len(places)), _FEWEST_COLUMNS), _MOST_COLUMNS)
    widths = (rows.lengths + limit - 1) // limit
    pooled = series.pooled(rows, limit, lambda sites, keys: keys // widths[sites], masks)
    described = {}
    for place in places:
        each, width = record.channels_of(place), int(widths[place])
        assert each is not None
        peaks = each.absmax.nan_to_num(0)
        top = peaks.topk(min(_TOP_CHANNELS, len(peaks)))
        described[place] = {
            "count": len(each),
            "width": width,
            "series": packing.floats(pooled[place, :, : math.ceil(len(each) / width)]),
            "top": top.indices.tolist(),
            "peaks": packing.floats(torch.cat([peaks.median()[None], top.values])),
            "dead": int(((each.zeros == each.count) & (each.count > 0)).sum()),
        }
    return described


def drift(record: Record, size: float) -> dict[str, Any] | None:
    """[site, quantile, window], in about `size` bytes."""
    places = list(range(len(record.sites)))
    most = int(size / (len(windows.QUANTILES) * packing.FLOAT_BYTES * max(len(places), 1)))
    if not (places and (parts := windows.joined_windows(record, min(most, _MOST_WINDOWS)))):
        return None
    values = torch.stack([windows.quantiles(record, places, part) for part in parts], 2)
    return {
        "spans": [[part[0].first, part[-1].last] for part in parts],
        "quantiles": windows.QUANTILES,
        "values": packing.floats(values),
    }
