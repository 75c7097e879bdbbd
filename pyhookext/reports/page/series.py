"""Long series cut to columns. A column keeps its extremes, so that no spike is lost."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.record.record import Record
from pyhookext.record.rows import SiteRows, integers
from pyhookext.reports.curves import Curve
from pyhookext.reports.experts import Load, routed_shares
from pyhookext.reports.page.packing import FLOAT_BYTES
from pyhookext.statistics.figures import figure

SERIES = ("leastRms", "rms", "absmax", "zeros", "nonfinite")
COLUMN_BYTES = len(SERIES) * FLOAT_BYTES
# Bounds the temporaries, however long the run is.
_ROWS_AT_ONCE = 2**18
# How many gaps between steps may be drawn narrower than they are. A thinned log has more.
_MOST_BREAKS = 40
_RECENT_STEPS = 50


class StepAxis:
    """The recorded steps of some records, to scale but for the widest gaps, such as a pause."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.steps = integers([])
        for keys in (part for x in records for part in x.history.keys.split(_ROWS_AT_ONCE)):
            if not (len(self.steps) and self.steps[self._ranks(keys)].equal(keys)):
                self.steps = torch.cat([self.steps, keys]).unique()
        gaps = self.steps.diff().sort().values
        widest = int(gaps[-min(_MOST_BREAKS, len(gaps) // 2 + 1)]) if len(gaps) else 1
        widths = self.steps.diff(append=self.steps[-1:] + widest).clamp(max=widest)
        self._twice_middles, self._length = 2 * widths.cumsum(0) - widths, int(widths.sum())
        # With more, some would hold no step.
        self.most_columns = self._length // widest

    def column_of(self, steps: Tensor, columns: int) -> Tensor:
        """The one that holds a step's middle, so that any two widths line up."""
        return self._twice_middles[self._ranks(steps)] * columns // max(2 * self._length, 1)

    def spans(self, columns: int) -> list[list[int]]:
        """The first and the last step of each column."""
        sizes = self.column_of(self.steps, columns).bincount(minlength=columns)
        ends = sizes.cumsum(0)
        return torch.stack([self.steps[ends - sizes], self.steps[ends - 1]], 1).tolist()

    def _ranks(self, steps: Tensor) -> Tensor:
        return torch.searchsorted(self.steps, steps.contiguous()).clamp(max=len(self.steps) - 1)


def pooled(
    rows: SiteRows, columns: int, column_of: Callable[[Tensor, Tensor], Tensor], masks: Tensor
) -> Tensor:
    """[site, series, column], with NaN for no value.

    `column_of` takes the rows' sites and keys. Where `masks` is true for a site, -inf is no fault.
    """
    shape = len(SERIES), len(rows.lengths), columns
    result = torch.full(shape, -math.inf, dtype=torch.float64, device="cpu")
    for start in range(0, len(rows.keys), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        keys, each = rows.keys[part], moments.unpack(rows.values[part])
        numbers = torch.arange(start, start + len(keys), device="cpu")
        sites = torch.searchsorted(rows.ends, numbers, right=True)
        cells, rms = sites * columns + column_of(sites, keys), figure(each, "rms")
        faults = each.nan + each.posinf + each.neginf * ~masks[sites]
        zeros = each.zeros / moments.count_of(each).double()
        series = -rms, rms, figure(each, "absmax"), zeros, faults.double()
        for into, values in zip(result, series, strict=True):
            into.view(-1).scatter_reduce_(0, cells, values.nan_to_num(-math.inf), "amax")
    return result.where(result > -math.inf, math.nan).abs().transpose(0, 1)


def pooled_curve(curve: Curve, axis: StepAxis, columns: int) -> Tensor:
    """[mean, least, largest or number of steps that were not finite, column]."""
    places, finite = axis.column_of(curve.steps, columns), curve.values.isfinite()
    blank = curve.values.new_full((columns,), math.nan)
    reduced = (
        blank.scatter_reduce(0, places[finite], curve.values[finite], how, include_self=False)
        for how in ("mean", "amin", "amax")
    )
    return torch.stack([*reduced, places[~finite].bincount(minlength=columns).double()])


def pooled_load(record: Record, load: Load, axis: StepAxis, columns: int) -> Tensor | None:
    """[expert, column]: the share of the tokens. A router has it only by a log's windows."""
    if load.router is None:
        return _load_of_modules(record, load.places, axis, columns)
    if len(windows := record.windows) < 2:
        return None
    shares = [routed_shares(x.histograms, load.router, len(load.shares)) for x in windows]
    spans = integers(axis.spans(columns))
    firsts, lasts = (integers([each[n] for each in windows]) for n in (0, 1))
    overlaps = (firsts <= spans[:, 1:]) & (spans[:, :1] <= lasts)
    return torch.stack(shares, 1)[:, overlaps.long().argmax(1)].where(overlaps.any(1), math.nan)


def _load_of_modules(
    record: Record, places: list[int | None], axis: StepAxis, columns: int
) -> Tensor:
    experts = integers([number for number, place in enumerate(places) if place is not None])
    sites = integers([place for place in places if place is not None])
    rows = record.history.select(sites)
    counts = moments.count_of(moments.unpack(rows.values))
    # An idle expert's history reaches further back than a busy one's, which has dropped steps.
    in_history = torch.zeros_like(sites).index_add_(0, rows.sites, counts)
    cut = (rows.lengths == rows.lengths.max()) & (in_history < record.figures["count"][sites])
    kept = rows.keys >= (rows.padded(rows.keys, 0)[:, 0] * cut).max()
    # Of a long log, a step is kept for the one expert that had a peak in it, without the others.
    steps, ranks = rows.keys.unique(return_inverse=True)
    tokens = torch.zeros_like(steps).index_add_(0, ranks, counts)
    kept &= 2 * tokens[ranks] >= tokens[-_RECENT_STEPS:].median()
    cells = experts[rows.sites] * columns + axis.column_of(rows.keys, columns)
    sums = counts.new_zeros(len(places) * columns).index_add_(0, cells, counts * kept)
    load = sums.view(len(places), columns).double()
    return load / load.sum(0)
