"""The two kinds of histogram bins, as csrc/core/binning.h defines them.

A histogram has two counters more than it has bins: the first holds what lies below the edges, and
the last what lies above.
"""

import functools
import math
import operator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pyhookext.errors import InvalidTypeError, InvalidValueError

MAX_BINS = 2**20

_KEY_SHIFT = 18
_KEYS_PER_OCTAVE = 32
_FIRST_FINE_EXPONENT = 127 - 64
_END_FINE_EXPONENT = 127 + 64
_CENTRE = 255 + (_END_FINE_EXPONENT - _FIRST_FINE_EXPONENT) * (_KEYS_PER_OCTAVE - 1)


@dataclass(frozen=True)
class Bins:
    """`n` equal-width bins from `low` to `high`, with the edges of `torch.histc`.

        hx.stats(x, histogram=hx.Bins(100, -3, 3))

    The last bin includes `high`. Values outside are counted in `below` and `above`.
    """

    n: int
    low: float
    high: float

    def __post_init__(self) -> None:
        try:
            n, low, high = operator.index(self.n), float(self.low), float(self.high)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidTypeError(
                f"Expected a whole number of bins and two numbers, but found {self!r}. "
                "Write it like Bins(100, -3.0, 3.0)."
            ) from error
        if not 1 <= n <= MAX_BINS:
            raise InvalidValueError(
                f"Expected 1 to {MAX_BINS:,} bins, but found {n:,}. "
                "histogram=True gives 1.6% resolution at any scale."
            )
        if not (low < high and math.isfinite((high - low) * n)):
            raise InvalidValueError(
                f"Expected a finite range with low < high, but found {low} to {high}. "
                "histogram=True needs no range."
            )
        for name, value in (("n", n), ("low", low), ("high", high)):
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class LogBins:
    """32 bins per octave for magnitudes from 2^-64 to 2^64, and one per octave beyond."""

    n: ClassVar[int] = 2 * _CENTRE - 1


Binning = Bins | LogBins
_LOG_BINS = LogBins()


def binning_for(histogram: bool | Bins | None) -> Binning | None:
    """Read the public `histogram=` argument."""
    if isinstance(histogram, Bins):
        return histogram
    if histogram is None or isinstance(histogram, bool):
        return _LOG_BINS if histogram else None
    raise InvalidTypeError(
        f"Expected histogram to be True, False or hx.Bins(n, low, high), but found {histogram!r}."
    )


def bins_argument(binning: Binning | None) -> tuple[int, float, float]:
    """The op's `bins`, `low` and `high`."""
    return (binning.n, binning.low, binning.high) if isinstance(binning, Bins) else (0, 0.0, 0.0)


def edges(binning: Binning) -> Tensor:
    """The `n + 1` edges, as float64 on the host."""
    if isinstance(binning, Bins):
        return torch.linspace(
            binning.low, binning.high, binning.n + 1, dtype=torch.float64, device="cpu"
        )
    positive = _positive_edges()
    return torch.cat([-positive.flip(0), positive])


def counter_indices(binning: Binning, values: Tensor) -> Tensor:
    """The counter that each finite value belongs to."""
    if isinstance(binning, Bins):
        position = (values - binning.low) * binning.n / (binning.high - binning.low)
        inside = position.clamp(0, binning.n - 1).long() + 1
        outside = inside.masked_fill(values < binning.low, 0)
        return outside.masked_fill(values > binning.high, binning.n + 1)
    # Not cached: on a GPU, another stream could read it before the one that makes it has run.
    bounds = _magnitude_edges(values.device).to(values.dtype)
    if values.dtype == torch.float64:
        bounds = bounds.clamp(max=2.0**128)
    distance = torch.bucketize(values.abs(), bounds, right=True)
    return _CENTRE + torch.where(values < 0, -distance, distance)


@functools.cache
def _positive_edges() -> Tensor:
    return _magnitude_edges(torch.device("cpu")).double().clamp(max=2.0**128)


def _magnitude_edges(device: torch.device) -> Tensor:
    """The positive edges as float32, in which the last, 2^128, reads as infinity."""
    fine_start, fine_end = (
        _KEYS_PER_OCTAVE * e for e in (_FIRST_FINE_EXPONENT, _END_FINE_EXPONENT)
    )
    ranges = [
        (_KEYS_PER_OCTAVE, fine_start, _KEYS_PER_OCTAVE),
        (fine_start, fine_end, 1),
        (fine_end, 256 * _KEYS_PER_OCTAVE, _KEYS_PER_OCTAVE),
    ]
    keys = torch.cat([torch.arange(*each, dtype=torch.int32, device=device) for each in ranges])
    return (keys << _KEY_SHIFT).view(torch.float32)
