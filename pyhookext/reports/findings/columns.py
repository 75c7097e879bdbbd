"""What several rules read from a record, for many sites at once."""

import math
import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from pyhookext.hooks.sites import Site
from pyhookext.kernels import moments
from pyhookext.kernels.binning import LogBins
from pyhookext.record.record import MODEL_INPUT, MODEL_OUTPUT, Record
from pyhookext.record.rows import SiteRows, integers
from pyhookext.statistics.figures import figure

GRADIENT_ATS = ("grad_output", "grad_input", "param_grad_unclipped", "param_grad")
# A record knows a layer's class only by its name.
_WITH_WEIGHTS = re.compile("Linear|Conv|Norm|Embed|Scale|Attention|LSTM|GRU|RNN|Experts")


def dtype_of(record: Record, place: int) -> torch.dtype | None:
    dtype = vars(torch).get(record.sites[place].dtype)
    return dtype if isinstance(dtype, torch.dtype) else None


def is_float(record: Record, place: int) -> bool:
    return (dtype := dtype_of(record, place)) is not None and dtype.is_floating_point


def floats(record: Record, *ats: str) -> list[int]:
    """The sites at `ats` that have held finite floating-point values."""
    finite = record.moments.finite.tolist()
    return [place for place in record.at(*ats) if finite[place] and is_float(record, place)]


def value_at(record: Record) -> str:
    return "output" if "output" in record.chosen.ats else "input"


def activations(record: Record) -> list[int]:
    """Each layer's main tensor, as they ran. Its further ones are often masks or caches."""
    sites = (record.sites[place].site for place in floats(record, value_at(record)))
    main = (site for site in sites if record.chosen.layer_of(site[0]) == site[0])
    return [record.index[site] for site in in_execution_order(record, main)]


def in_execution_order(record: Record, sites: Iterable[Site]) -> list[Site]:
    """The forward pass and then the backward pass. Where that is unknown, the model's order."""
    names = dict.fromkeys([*record.chosen.called, *record.chosen.kinds])
    ranks = {name: rank for rank, name in enumerate(names)}

    def key(site: Site) -> tuple[int, int, bool]:
        name, at = site
        rank = ranks.get(name, ranks.get(name.rpartition(".")[0], len(ranks)))
        if at in GRADIENT_ATS:
            return 3, -rank, at != "grad_output"
        return {MODEL_INPUT: 0, MODEL_OUTPUT: 2}.get(at, 1), rank, at != "input"

    return sorted(sites, key=key)


def has_weights(record: Record, name: str) -> bool:
    return _WITH_WEIGHTS.search(record.chosen.kinds.get(name, "")) is not None


def has_fine_bins(record: Record) -> bool:
    """Only the default bins. The user's own may be too coarse to estimate a share from."""
    return isinstance(record.run.binning, LogBins)


def over_sites(record: Record, places: list[int], name: str, how: str) -> tuple[Tensor, Tensor]:
    """The recorded steps, and in each the "sum" or the "amax" of a figure of these sites."""
    rows = record.history.select(integers(places))
    steps, columns = rows.keys.unique(return_inverse=True)
    values = figure(moments.unpack(rows.values), name).nan_to_num(0)
    return steps, values.new_zeros(len(steps)).scatter_reduce(0, columns, values, how)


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
