"""What can be estimated from a histogram: quantiles, and the share past a threshold."""

from dataclasses import dataclass

import torch
from torch import Tensor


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
class Distribution:
    """The occupied intervals of the non-zero values, cut to the exact extremes, and the zeros."""

    lows: Tensor
    highs: Tensor
    counts: Tensor
    zeros: int

    @classmethod
    def of(cls, histogram: Histogram, low: float, high: float, zeros: int) -> "Distribution":
        edges, inside = histogram.edges, histogram.counts
        counts = torch.cat(
            [inside.new_tensor([histogram.below]), inside, inside.new_tensor([histogram.above])]
        )
        if zeros:
            counts[_zero_counter(edges, counts, zeros)] -= zeros
        bounds = torch.cat([edges.new_tensor([low]), edges, edges.new_tensor([high])])
        bounds = bounds.clamp(low, high)
        occupied = counts > 0
        return cls(bounds[:-1][occupied], bounds[1:][occupied], counts[occupied], zeros)

    @property
    def total(self) -> int:
        return int(self.counts.sum()) + self.zeros

    def magnitudes(self) -> "Distribution":
        nearest = torch.maximum(self.lows, -self.highs).clamp(min=0)
        farthest = torch.maximum(-self.lows, self.highs)
        return Distribution(nearest, farthest, self.counts, self.zeros)

    def quantile(self, q: Tensor, low: float | None, high: float) -> Tensor:
        """`torch.quantile`, with each value at the middle of its bin and the extremes exact."""
        middles = torch.cat([self.lows / 2 + self.highs / 2, self.lows.new_zeros(1)])
        middles, order = middles.sort()
        ends = torch.cat([self.counts, self.counts.new_tensor([self.zeros])])[order].cumsum(0)
        last = self.total - 1

        def ranked(rank: Tensor) -> Tensor:
            value = middles[torch.searchsorted(ends, rank.long(), right=True)]
            return (value if low is None else value.where(rank > 0, low)).where(rank < last, high)

        position = q * last
        before, after, weight = ranked(position.floor()), ranked(position.ceil()), position.frac()
        return before.where(before == after, before * (1 - weight) + after * weight)

    def count_up_to(self, threshold: float) -> float:
        """How many non-zero values are at most `threshold`, if they fill their bins evenly."""
        shares = ((threshold - self.lows) / (self.highs - self.lows)).clamp(0, 1)
        return float((shares.where(self.highs > threshold, 1) * self.counts).sum())

    def bars(self, n: int, low: float, high: float) -> Tensor:
        """The counts in `n` equal-width bars from `low` to `high`, for drawing."""
        if low == high:
            return self.lows.new_zeros(n).index_fill(0, torch.tensor(n // 2), self.total)
        steps = torch.linspace(0, 1, n + 1, dtype=torch.float64, device="cpu")
        edges = (low * (1 - steps) + high * steps)[:, None]
        shares = ((edges - self.lows) / (self.highs - self.lows)).nan_to_num(1).clamp(0, 1)
        shares[0].masked_fill_(self.highs == low, 0)
        counts = (shares * self.counts).sum(1).diff().clamp(min=0)
        if low <= 0 <= high:
            counts[min(int(-low / (high - low) * n), n - 1)] += self.zeros
        return counts


def _zero_counter(edges: Tensor, counts: Tensor, zeros: int) -> int:
    index = int(torch.searchsorted(edges, 0.0, right=True))
    # Zero on an edge, or within rounding of one, may have been counted on the other side.
    candidates = (index - 1,) if edges[-1] == 0 else (index, index - 1, index + 1)
    return next((i for i in candidates if 0 <= i < len(counts) and counts[i] >= zeros), index)
