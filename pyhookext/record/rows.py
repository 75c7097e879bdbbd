"""Tables in which each site has its own number of rows: steps, occupied bins or channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyhookext.kernels import moments

ALL_STEPS = range(2**62)


def integers(values: object, *shape: int) -> Tensor:
    """A host tensor, whatever the default device is."""
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
    return tensor.view(shape) if shape else tensor


@dataclass(frozen=True, eq=False)
class SiteRows:
    """Sorted by site and then by key. A row's value is a count, or the words of its moments."""

    # How many rows each site has.
    lengths: Tensor
    keys: Tensor
    values: Tensor

    @classmethod
    def none(cls, sites: int, *value_shape: int) -> "SiteRows":
        return cls(integers([0] * sites), integers([]), integers([], 0, *value_shape))

    @classmethod
    def occupied(cls, counters: Tensor) -> "SiteRows":
        """The non-zero counts of dense histograms, one per row, on their own device."""
        sites, keys = counters.nonzero().unbind(1)
        return cls(sites.bincount(minlength=len(counters)), keys.int(), counters[sites, keys])

    @classmethod
    def numbered(cls, blocks: Sequence[Tensor | None]) -> "SiteRows":
        """Each site's block of moments, with keys from 0."""
        lengths = integers([0 if each is None else len(each) for each in blocks])
        words = [integers([], 0, moments.WORDS), *(each for each in blocks if each is not None)]
        return cls(lengths, places_in_runs(lengths), torch.cat(words))

    @classmethod
    def joined(cls, parts: Sequence["SiteRows"]) -> "SiteRows":
        """The sites of one part after those of the other."""
        columns = zip(*((each.lengths, each.keys, each.values) for each in parts), strict=True)
        return parts[0] if len(parts) == 1 else cls(*map(torch.cat, columns))

    @classmethod
    def grouped(cls, count: int, sites: Tensor, keys: Tensor, values: Tensor) -> "SiteRows":
        """From rows in any order. Those with the same site and key are merged, in that order."""
        order = keys.argsort(stable=True)
        order = order[sites[order].argsort(stable=True)]
        sites, keys, values = sites[order], keys[order], values[order]
        first = torch.ones_like(sites, dtype=torch.bool)
        first[1:] = (sites[1:] != sites[:-1]) | (keys[1:] != keys[:-1])
        if first.all():
            return cls(sites.bincount(minlength=count), keys, values)
        totals = _merged_runs(values, (first.cumsum(0) - 1).bincount())
        return cls(sites[first].bincount(minlength=count), keys[first], totals)

    @classmethod
    def summed(cls, parts: Sequence["SiteRows"]) -> "SiteRows":
        """For one or more tables of the same sites."""
        filled = [each for each in parts if len(each.keys)] or parts[:1]
        if len(filled) == 1:
            return filled[0]
        columns = zip(*((each.sites, each.keys, each.values) for each in filled), strict=True)
        return cls.grouped(len(parts[0].lengths), *map(torch.cat, columns))

    @cached_property
    def ends(self) -> Tensor:
        return self.lengths.cumsum(0)

    @property
    def sites(self) -> Tensor:
        """The site of each row."""
        return torch.repeat_interleave(self.lengths)

    def of(self, site: int) -> tuple[Tensor, Tensor]:
        """The keys and the values of one site."""
        end = int(self.ends[site])
        rows = slice(end - int(self.lengths[site]), end)
        return self.keys[rows], self.values[rows]

    def where(self, kept: Tensor) -> "SiteRows":
        lengths = self.sites[kept].bincount(minlength=len(self.lengths))
        return SiteRows(lengths, self.keys[kept], self.values[kept])

    def among(self, keys: range) -> "SiteRows":
        kept = (self.keys >= keys.start) & (self.keys < keys.stop)
        return self if kept.all() else self.where(kept)

    def select(self, sites: Tensor, last: int | None = None) -> "SiteRows":
        """The given sites in the given order, with at most the `last` rows of each."""
        lengths = self.lengths[sites] if last is None else self.lengths[sites].clamp(max=last)
        rows = places_before(self.ends[sites], lengths)
        return SiteRows(lengths, self.keys[rows], self.values[rows])

    def placed(self, count: int, places: Tensor) -> "SiteRows":
        """As a table of `count` sites, among which these have the distinct `places`."""
        rows = self if (places.diff() > 0).all() else self.select(places.argsort())
        lengths = self.lengths.new_zeros(count).index_copy_(0, places, self.lengths)
        return SiteRows(lengths, rows.keys, rows.values)

    def padded(self, column: Tensor, fill: float) -> Tensor:
        """A value per row as a matrix of at least one column, in which each site's come first."""
        width = max(1, int(self.lengths.max())) if len(self.lengths) else 1
        present = torch.arange(width, device="cpu") < self.lengths[:, None]
        return column.new_full(present.shape, fill).masked_scatter_(present, column)

    def totals(self) -> Tensor:
        """All rows of each site, merged."""
        totals = self.values.new_zeros(len(self.lengths), *self.values.shape[1:])
        some = self.lengths > 0
        totals[some] = _merged_runs(self.values, self.lengths[some])
        return totals


def places_in_runs(lengths: Tensor) -> Tensor:
    """0, 1, 2, ... starting anew with each run."""
    starts = lengths.cumsum(0) - lengths
    return torch.arange(int(lengths.sum()), device="cpu") - starts.repeat_interleave(lengths)


def places_before(ends: Tensor, lengths: Tensor) -> Tensor:
    """The places in runs that have these ends and lengths, one run after the other."""
    return (ends - lengths).repeat_interleave(lengths) + places_in_runs(lengths)


def _merged_runs(values: Tensor, lengths: Tensor) -> Tensor:
    """One value for each run of rows. Moments merge in pairs, and a lone row stays as it is."""
    if values.dim() == 1:
        return values.new_zeros(len(lengths)).index_add_(
            0, torch.repeat_interleave(lengths), values
        )
    while len(values) > len(lengths):
        odd = places_in_runs(lengths) % 2 == 1
        rights, halved = odd.nonzero()[:, 0], values[~odd]
        pairs = (~odd).cumsum(0)[rights] - 1
        halved[pairs] = moments.merged_words(halved[pairs], values[rights])
        values, lengths = halved, (lengths + 1) // 2
    return values
