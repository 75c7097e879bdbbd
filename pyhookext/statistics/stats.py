"""`hx.stats` and the `Stats` that it returns."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar, overload

import torch
from torch import Tensor

from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.kernels.accumulate import Extras, accumulator, summarise_on_cpu
from pyhookext.kernels.binning import Binning, Bins, binning_for, edges
from pyhookext.kernels.moments import unpack, unpack_bytes
from pyhookext.kernels.state import State
from pyhookext.statistics.distribution import Distributions, Histogram
from pyhookext.statistics.figures import Channels, figures, scalar_figures
from pyhookext.statistics.masks import as_bool_mask, fits
from pyhookext.statistics.values import dense_parts, dense_whole

_Number = TypeVar("_Number", int, float)


class _Figure(Generic[_Number]):
    """A read-only attribute of `Stats`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, stats: "Stats | None", owner: type) -> _Number:
        value: Any = self if stats is None else stats._figures[self._name]
        return value  # type: ignore[no-any-return]

    def __set__(self, stats: "Stats", value: _Number) -> None:
        raise AttributeError(f"Stats never change, so {self._name} cannot be set.")


class Stats:
    """The statistics of everything that was seen. They reach the host when first read.

    `count` covers every element. The floats cover the finite ones; with none, `l1` and `l2` are 0
    and the rest NaN. `a + b` gives the statistics of both inputs together.
    """

    count = _Figure[int]()
    nan = _Figure[int]()
    posinf = _Figure[int]()
    neginf = _Figure[int]()
    zeros = _Figure[int]()
    mean = _Figure[float]()
    std = _Figure[float]()
    min = _Figure[float]()
    max = _Figure[float]()
    absmax = _Figure[float]()
    rms = _Figure[float]()
    l1 = _Figure[float]()
    l2 = _Figure[float]()
    _bytes: tuple[bytearray, Binning | None]

    def __init__(self, state: State) -> None:
        """Takes over `state`, which nothing may write from here on."""
        self._state = state

    @classmethod
    def _from_bytes(cls, memory: bytearray, binning: Binning | None) -> "Stats":
        """No tensor is made until more than a figure is read."""
        self = cls.__new__(cls)
        self._bytes, self._figures = (memory, binning), scalar_figures(unpack_bytes(memory))
        return self

    @property
    def histogram(self) -> Histogram | None:
        """The counts per bin, or None if the histogram was off."""
        counters, binning = self._host.counters, self._host.binning
        if counters is None or binning is None:
            return None
        below, above = int(counters[0]), int(counters[-1])
        return Histogram(counters[1:-1].clone(), edges(binning), below, above)

    @property
    def channels(self) -> Channels | None:
        """The counts and floats per channel, or None without a `channel_dim`."""
        words = self._host.channels
        return None if words is None else Channels(**figures(unpack(words)))

    @overload
    def quantile(self, q: float) -> float: ...
    @overload
    def quantile(self, q: Sequence[float] | Tensor) -> Tensor: ...
    def quantile(self, q: float | Sequence[float] | Tensor) -> float | Tensor:
        """`torch.quantile` of the finite elements, to within 1.6% with the default bins."""
        return _quantile(self._distribution.quantile, q)

    @overload
    def abs_quantile(self, q: float) -> float: ...
    @overload
    def abs_quantile(self, q: Sequence[float] | Tensor) -> Tensor: ...
    def abs_quantile(self, q: float | Sequence[float] | Tensor) -> float | Tensor:
        """The quantile of the magnitudes: the usual clipping range for quantisation."""
        return _quantile(self._distribution.abs_quantile, q)

    def overflow(self, dtype: torch.dtype) -> float:
        """The share of finite elements that lie past the range of `dtype`, to within one bin."""
        lowest, highest, _ = _limits(dtype)
        values = self._distribution
        outside = float(values.nonzero - values.nonzero_between(lowest, highest))
        # The extremes are exact, so a lone outlier is never rounded away.
        known = (self.max > highest) + (self.min < lowest)
        return max(outside, known) / max(int(values.total), 1)

    def underflow(self, dtype: torch.dtype) -> float:
        """The share of finite elements that a cast to `dtype` makes zero, to within one bin."""
        values, flushed = self._distribution, _limits(dtype)[2]
        return float(values.nonzero_between(-flushed, flushed)) / max(int(values.total), 1)

    def __add__(self, other: "Stats") -> "Stats":
        if not isinstance(other, Stats):
            return NotImplemented
        if self._state.binning != other._state.binning:
            raise InvalidValueError(
                f"Expected Stats with the same bins, but found {self._state.binning} and "
                f"{other._state.binning}. Pass the same histogram= for both."
            )
        counts = [_channel_count(each._state) for each in (self, other)]
        if counts[0] != counts[1]:
            raise InvalidValueError(
                f"Expected Stats with the same channels, but found {counts[0]} and {counts[1]}. "
                "Leave channel_dim out to add tensors of different widths."
            )
        return Stats(self._state + other._state)

    def __radd__(self, other: int) -> "Stats":
        # `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        shown = [f"count={self.count}"]
        shown += [f"{name}={self._figures[name]:.4g}" for name in ("mean", "std", "min", "max")]
        counts = ("zeros", "nan", "posinf", "neginf")
        shown += [f"{name}={self._figures[name]}" for name in counts if self._figures[name]]
        return f"Stats({', '.join(shown)})"

    @cached_property
    def _state(self) -> State:
        return State.from_bytes(*self._bytes)

    @cached_property
    def _host(self) -> State:
        return self._state.to_host()

    @cached_property
    def _figures(self) -> dict[str, Any]:
        return scalar_figures(self._state.read_moments())

    @cached_property
    def _distribution(self) -> Distributions:
        counts, binning = self._host.counters, self._host.binning
        if counts is None or binning is None:
            raise InvalidValueError(
                "Expected a histogram to estimate from, but it was off. Pass histogram=True."
            )
        # With the last counter, so that there is always one.
        counters = torch.cat([counts[:-1].nonzero(), counts.new_tensor([[binning.n + 1]])]).T
        return Distributions.of(binning, counters, counts[counters], unpack(self._host.words[None]))


def _channel_count(state: State) -> int | str:
    return "none" if state.channels is None else len(state.channels)


def _quantile(estimate: Callable[[Tensor], Tensor], q: Any) -> float | Tensor:
    try:
        levels = torch.as_tensor(q, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(f"Expected q to be a number or several, but found {q!r}.") from error
    if not ((levels >= 0) & (levels <= 1)).all():
        raise InvalidValueError(
            f"Expected q from 0 to 1, but found {q!r}. The 99th percentile is 0.99."
        )
    result = estimate(levels.flatten()).view(levels.shape)
    return result if levels.dim() or isinstance(q, Tensor) else result.item()


def _limits(dtype: torch.dtype) -> tuple[float, float, float]:
    """The lowest and highest value of `dtype`, and the largest magnitude that it makes zero."""
    if not isinstance(dtype, torch.dtype) or dtype.is_complex or dtype == torch.bool:
        raise InvalidTypeError(
            f"Expected a float or integer dtype such as torch.float16, but found {dtype!r}."
        )
    if not dtype.is_floating_point:
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max, math.nextafter(1, 0)
    # The lowest bit alone is the smallest positive value; finfo's eps is wrong for some fp8 types.
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    smallest = torch.ones((), dtype=bits, device="cpu").view(dtype).item()
    return -torch.finfo(dtype).max, torch.finfo(dtype).max, smallest / 2


def stats(
    x: Tensor,
    *,
    histogram: bool | Bins = True,
    channel_dim: int | None = None,
    mask: Tensor | None = None,
) -> Stats:
    """Counts, moments, norms and a histogram of `x`, from one pass on its own device.

        s = hx.stats(x)
        s.mean, s.std, s.nan, s.abs_quantile(0.999), s.overflow(torch.float16)
        hx.stats(hidden, channel_dim=-1, mask=attention_mask).channels.absmax

    `histogram=True` needs no range. `hx.Bins(n, low, high)` gives equal-width bins.
    `mask` covers the leading dimensions of `x`. Where it is False or 0, nothing is counted.
    """
    if not isinstance(x, Tensor):
        raise InvalidTypeError(
            f"Expected a tensor, but found {type_name(x)}. Convert it with torch.as_tensor."
        )
    binning = binning_for(histogram)
    if channel_dim is None and mask is None:
        if memory := summarise_on_cpu(x, binning):
            return Stats._from_bytes(memory, binning)
        parts = dense_parts(x)
        state = State.empty(x.device, binning)
        for part in parts:
            accumulator(state)(part)
        return Stats(state)

    x = dense_whole(x)
    kept = None if mask is None else _fitted(as_bool_mask(mask), x)
    dim = 0 if channel_dim is None else _existing_dim(channel_dim, x)
    state = State.empty(x.device, binning, None if channel_dim is None else x.size(dim))
    accumulator(state)(x, 0, Extras(None, kept, state.channels, dim))
    return Stats(state)


def _fitted(mask: Tensor, x: Tensor) -> Tensor:
    if not fits(mask, x):
        raise InvalidValueError(
            f"Expected a mask with the leading dimensions of {tuple(x.shape)}, but found "
            f"{tuple(mask.shape)}. Permute x, or expand the mask."
        )
    return mask.to(x.device)


def _existing_dim(dim: int, x: Tensor) -> int:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise InvalidTypeError(
            f"Expected channel_dim to be an int such as 1 or -1, but found {dim!r}."
        )
    if not -x.dim() <= dim < x.dim():
        raise InvalidValueError(
            f"Expected channel_dim to be a dimension of {tuple(x.shape)}, but found {dim}."
        )
    return dim % x.dim()
