"""What can be estimated from histograms: quantiles, shares past a limit, and coarser bins."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyhookext.kernels.binning import Binning, edges
from pyhookext.kernels.moments import Moments


@dataclass(frozen=True, eq=False)
class Histogram:
    """`counts[i]` values lie between `edges[i]` and `edges[i + 1]`.

    With `below` and `above` it holds every finite element once.
    """

    counts: Tensor
    edges: Tensor
    below: int
    above: int

    def __repr__(self) -> str:
        return (
            f"Histogram({len(self.counts)} bins from {self.edges[0]:.3g} to {self.edges[-1]:.3g}, "
            f"inside={int(self.counts.sum())}, below={self.below}, above={self.above})"
        )


@dataclass(frozen=True, eq=False)
class Distributions:
    """A batch of histograms, one per row, in which values are taken to fill their bins evenly.

    Each has the occupied bins of its non-zero values in order, cut to the exact extremes. Limits
    and results have a row per histogram too.
    """

    lows: Tensor
    highs: Tensor
    counts: Tensor
    # Each is one column.
    zeros: Tensor
    min: Tensor
    max: Tensor

    @classmethod
    def of(
        cls, binning: Binning, counters: Tensor, counts: Tensor, moments: Moments
    ) -> "Distributions":
        """`counters` says whose `counts` these are. Rows are padded with the last, and 0."""
        low, high, zeros = moments.min[:, None], moments.max[:, None], moments.zeros[:, None]
        inner = edges(binning)
        bounds = torch.cat([inner.new_tensor([-math.inf]), inner, inner.new_tensor([math.inf])])
        holds_zero = counters == _zero_counter(inner, counters, counts, zeros)
        # With `histogram_every`, the histogram has only some of the zeros.
        removed = torch.minimum(counts, zeros) * holds_zero
        lows, highs = (bounds[counters + side].clamp(low, high) for side in (0, 1))
        return cls(lows, highs, counts - removed, removed.sum(1, keepdim=True), low, high)

    @property
    def nonzero(self) -> Tensor:
        return self.counts.sum(1, keepdim=True)

    @property
    def total(self) -> Tensor:
        return self.nonzero + self.zeros

    def quantile(self, q: Tensor) -> Tensor:
        """`torch.quantile`, with each value at the middle of its bin and the extremes exact."""
        return self._quantile(self.lows / 2 + self.highs / 2, q, self.min, self.max)

    def abs_quantile(self, q: Tensor) -> Tensor:
        nearest = torch.maximum(self.lows, -self.highs).clamp(min=0)
        farthest = torch.maximum(-self.lows, self.highs)
        return self._quantile(nearest / 2 + farthest / 2, q, None, self.max.maximum(-self.min))

    def nonzero_up_to(self, limits: Tensor | float, inclusive: bool = True) -> Tensor:
        limits = torch.as_tensor(limits, dtype=torch.float64, device="cpu")
        limits = (limits + torch.zeros_like(self.min)).contiguous()
        whole = torch.searchsorted(self.highs, limits, right=inclusive)
        cut = whole.clamp(max=self.counts.size(1) - 1)
        low, high = self.lows.gather(1, cut) / 2, self.highs.gather(1, cut) / 2
        share = ((limits / 2 - low) / (high - low)).nan_to_num(0).clamp(0, 1)
        left_out = self.counts.gather(1, cut) * (1 - share.where(whole == cut, 1))
        return self.counts.cumsum(1).gather(1, cut) - left_out

    def nonzero_between(self, low: Tensor | float, high: Tensor | float) -> Tensor:
        """Both ends included."""
        return self.nonzero_up_to(high) - self.nonzero_up_to(low, inclusive=False)

    def rebinned(self, new_edges: Tensor) -> Tensor:
        """The counts below the edges, between them and above. The last bin includes its end."""
        first, last = new_edges[:, :-1], new_edges[:, -1:]
        ends = [
            torch.zeros_like(self.min),
            self.nonzero_up_to(first, inclusive=False) + self.zeros * (first > 0).double(),
            self.nonzero_up_to(last) + self.zeros * (last >= 0).double(),
            self.total,
        ]
        return torch.cat(ends, 1).diff().clamp(min=0)

    def bar_edges(self, n: int) -> Tensor:
        """Of `n` equal bars for drawing. One outlier would flatten them, so 0.1% a side is cut."""
        low, high = self.quantile(self.lows.new_tensor([0.001, 0.999])).chunk(2, 1)
        parts = torch.linspace(0, 1, n + 1, dtype=torch.float64, device="cpu")
        return (low * (1 - parts) + high * parts).clamp(low, high)

    def bars(self, bar_edges: Tensor) -> Tensor:
        """The counts between `bar_edges`. Where there is no range, all is in the middle bar."""
        counts = self.rebinned(bar_edges)[:, 1:-1]
        lone = torch.zeros_like(counts)
        lone[:, counts.size(1) // 2] = self.total[:, 0]
        return counts.where(bar_edges[:, :1] < bar_edges[:, -1:], lone)

    def _quantile(self, middles: Tensor, q: Tensor, low: Tensor | None, high: Tensor) -> Tensor:
        middles, order = torch.cat([middles, torch.zeros_like(self.min)], 1).sort()
        ends = torch.cat([self.counts, self.zeros], 1).gather(1, order).cumsum(1)
        last = self.total - 1

        def ranked(rank: Tensor) -> Tensor:
            place = torch.searchsorted(ends, rank.long(), right=True)
            value = middles.gather(1, place.clamp(max=ends.size(1) - 1))
            return (value if low is None else value.where(rank > 0, low)).where(rank < last, high)

        position = q * last
        before, after, weight = ranked(position.floor()), ranked(position.ceil()), position.frac()
        between = before.where(before == after, before * (1 - weight) + after * weight)
        return between.where(last >= 0, math.nan)


def _zero_counter(inner_edges: Tensor, counters: Tensor, counts: Tensor, zeros: Tensor) -> Tensor:
    index = int(torch.searchsorted(inner_edges, 0.0, right=True))
    # Zero on an edge, or within rounding of one, may have been counted on the other side.
    candidates = (index - 1,) if inner_edges[-1] == 0 else (index, index - 1, index + 1)
    chosen = torch.full_like(zeros, candidates[0])
    for candidate in reversed(candidates):
        fits = ((counters == candidate) & (counts >= zeros)).any(1, keepdim=True)
        chosen = chosen.masked_fill(fits, candidate)
    return chosen
