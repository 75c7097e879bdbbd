"""Adds a dense tensor to a state, natively where there is a kernel."""

import functools
from typing import Protocol

from torch import Tensor

from pyhookext.kernels import backends, native
from pyhookext.kernels.accumulate_in_torch import Extras, accumulate_in_torch
from pyhookext.kernels.binning import Bins, bins_argument
from pyhookext.kernels.state import State
from pyhookext.kernels.streams import CudaStreamOrder
from pyhookext.kernels.workspace import workspace_for

__all__ = ["Accumulator", "Extras", "accumulator"]

_NO_EXTRAS = Extras()


class Accumulator(Protocol):
    def __call__(self, tensor: Tensor, order: int = 0, extras: Extras | None = None) -> None: ...


def accumulator(state: State) -> Accumulator:
    """A function that adds a tensor to `state`, with every choice made ahead of the hot path.

    `state.words` may be a monitor's account. `order` then numbers the observation.
    """
    streams, device = state.streams, state.words.device
    if not backends.is_native(device):
        return functools.partial(_add_in_torch, state)
    op, words, counters = native.accumulate, state.words, state.counters
    linear, bins = isinstance(state.binning, Bins), bins_argument(state.binning)

    if isinstance(streams, CudaStreamOrder):

        def add_on_gpu(tensor: Tensor, order: int = 0, extras: Extras | None = None) -> None:
            extras = extras or _NO_EXTRAS
            workspace = workspace_for(device, streams.join(extras.loss_scale, extras.mask))
            op(tensor, words, counters, order, *bins, *extras, workspace)

        return add_on_gpu

    def add(tensor: Tensor, order: int = 0, extras: Extras | None = None) -> None:
        if extras or linear:
            op(tensor, words, counters, order, *bins, *(extras or ()))
        else:
            op(tensor, words, counters, order)

    return add


def _add_in_torch(
    state: State, tensor: Tensor, order: int = 0, extras: Extras | None = None
) -> None:
    extras = extras or _NO_EXTRAS
    if isinstance(state.streams, CudaStreamOrder):
        state.streams.join(extras.loss_scale, extras.mask)
    # Torch ops read, change and write back, which two streams must not do at once.
    with state.streams.exclusive():
        accumulate_in_torch(tensor, state, order, extras)
