"""What several rules read from a record, for many sites at once."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.kernels.binning import LogBins
from pyhookext.record.record import Record
from pyhookext.record.rows import SiteRows, integers
from pyhookext.statistics.figures import figure

GRADIENT_ATS = ("grad_output", "grad_input", "param_grad_unclipped", "param_grad")


def dtype_of(record: Record, place: int) -> torch.dtype | None:
    dtype = vars(torch).get(record.sites[place].dtype)
    return dtype if isinstance(dtype, torch.dtype) else None


def floats(record: Record, *ats: str) -> list[int]:
    """The sites at `ats` that have held finite floating-point values."""
    finite = record.moments.finite.tolist()
    dtypes = ((place, dtype_of(record, place)) for place in record.at(*ats))
    return [place for place, dtype in dtypes if finite[place] and dtype and dtype.is_floating_point]


def has_fine_bins(record: Record) -> bool:
    """Only the default bins. The user's own may be too coarse to estimate a share from."""
    return isinstance(record.run.binning, LogBins)


class Steps:
    """Some sites' history as matrices, with a row per site that is filled from the left."""

    def __init__(
        self,
        record: Record,
        places: list[int],
        kept: Callable[[moments.Moments], Tensor] | None = None,
        last: int | None = None,
    ) -> None:
        """Of each site's steps that are `kept`, the `last`."""
        rows: SiteRows = record.history.select(integers(places), None if kept else last)
        if kept:
            rows = rows.where(kept(moments.unpack(rows.values)))
            rows = rows if last is None else rows.select(integers(range(len(places))), last)
        self._rows, self.lengths = rows, rows.lengths
        self.numbers = rows.padded(rows.keys, -1)

    def __getitem__(self, name: str) -> Tensor:
        """A figure of `Stats`, filled up with NaN."""
        values = figure(moments.unpack(self._rows.values), name)
        return self._rows.padded(values.double(), math.nan)
