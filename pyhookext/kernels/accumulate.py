"""Adds a dense tensor to a state, natively where there is a kernel."""

from typing import Protocol

from torch import Tensor

from pyhookext.kernels import backends, native
from pyhookext.kernels.accumulate_in_torch import Extras, accumulate_in_torch
from pyhookext.kernels.binning import Bins
from pyhookext.kernels.state import State

__all__ = ["Accumulator", "Extras", "accumulator"]


class Accumulator(Protocol):
    def __call__(self, tensor: Tensor, order: int = 0, extras: Extras | None = None) -> None: ...


def accumulator(state: State) -> Accumulator:
    """A function that adds a tensor to `state`, with every choice made ahead of the hot path.

    `state.words` may be a monitor's account. `order` then numbers the observation.
    """
    if not backends.is_native(state.words.device):
        return lambda tensor, order=0, extras=None: accumulate_in_torch(
            tensor, state, order, extras or Extras()
        )
    op, words, counters, binning = native.accumulate, state.words, state.counters, state.binning
    linear = isinstance(binning, Bins)
    bins = (binning.n, binning.low, binning.high) if isinstance(binning, Bins) else (0, 0.0, 0.0)

    def add(tensor: Tensor, order: int = 0, extras: Extras | None = None) -> None:
        if extras or linear:
            op(tensor, words, counters, order, *bins, *(extras or ()))
        else:
            op(tensor, words, counters, order)

    return add
