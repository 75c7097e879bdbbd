"""Adds a dense tensor to a state, natively where there is a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from pyhookext.kernels import backends, moments, native
from pyhookext.kernels.accumulate_in_torch import Extras, accumulate_in_torch
from pyhookext.kernels.binning import Binning, Bins, bins_argument
from pyhookext.kernels.state import State
from pyhookext.kernels.streams import CudaStreamOrder, StreamOrder
from pyhookext.kernels.workspace import workspace_for

__all__ = [
    "Accumulator",
    "Extras",
    "TryAdd",
    "accumulate_many",
    "accumulator",
    "plain_accumulator",
    "summarise_on_cpu",
]

_CPU, _NO_EXTRAS = torch.device("cpu"), Extras()
# Takes a tensor and its order, and says whether it has added it.
TryAdd = Callable[[Tensor, int], bool]


class Accumulator(Protocol):
    def __call__(self, tensor: Tensor, order: int = 0, extras: Extras | None = None) -> None: ...


def accumulator(state: State) -> Accumulator:
    """A function that adds a tensor to `state`, with every choice made ahead of the hot path.

    `state.words` may be a site state. `order` then numbers the observation.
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


def plain_accumulator(state: State) -> TryAdd:
    """The shortest way from a hook. It takes only a plain tensor on the state's device."""
    add, device = accumulator(state), state.words.device

    def try_add(tensor: Tensor, order: int) -> bool:
        if plain := native.is_plain(tensor) and tensor.device == device:
            add(tensor, order)
        return plain

    if not (state.words.is_cpu and backends.is_native(_CPU)):
        return try_add
    assert native.extension is not None
    bound = state.words, state.counters, *bins_argument(state.binning)
    return native.extension.bound_accumulate(try_add, native.observers, *bound)  # type: ignore[no-any-return]


def summarise_on_cpu(tensor: Tensor, binning: Binning | None) -> bytearray | None:
    """The words and counters of a new state, or None unless `tensor` is plain and on the CPU.

    Making two tensors to hold them would take longer than the pass over a small input.
    """
    if not (tensor.is_cpu and backends.is_native(_CPU)):
        return None
    counters = binning.n + 2 if binning else 0
    return native.summarise(tensor, counters, *bins_argument(binning))  # type: ignore[no-any-return]


def accumulate_many(
    tensors: Sequence[Tensor],
    words: Tensor,
    rows: Sequence[int],
    counters: Sequence[Tensor] | None = None,
    binning: Binning | None = None,
    order: int = 0,
    loss_scale: Tensor | None = None,
    streams: StreamOrder | None = None,
) -> None:
    """Adds `tensors[i]` to `words[rows[i]]`, and to the histogram `counters[i]`, with no sync.

    `tensors` are dense and have memory of their own, as what `dense_parts` returns and plain
    `Parameter`s do. They need no `detach()`, and dtypes and strides may differ. They, `words`,
    `counters` and `loss_scale` are on one device.

    `words` is a contiguous int64 table whose rows are bare moments or site states. A row may be
    named more than once. `counters` is None to leave the histograms out; `binning` is then ignored.
    `tensors[i]` is observation `order + i`, and an `order` of 0 notes no onset. `streams` is
    the order of the table's owner, and may be left out for a table that only this stream uses.

    For the statistics of an update, `torch.sub(new, old, out=old)` needs no further memory.
    """
    device, streams = words.device, streams or StreamOrder.on(words.device)
    counters = () if counters is None else tuple(counters)
    on_gpu = isinstance(streams, CudaStreamOrder)
    stream = streams.join(loss_scale) if isinstance(streams, CudaStreamOrder) else None
    if backends.is_native(device):
        workspace = workspace_for(device, stream) if on_gpu else None
        bins = bins_argument(binning)
        native.accumulate_many(tensors, words, rows, counters, order, *bins, loss_scale, workspace)
        return
    real, extras = moments.real_dtype(device), Extras(loss_scale)
    with streams.exclusive():
        for i, (tensor, row) in enumerate(zip(tensors, rows, strict=True)):
            counts, kind = (counters[i], binning) if counters else (None, None)
            state = State(words[row], counts, kind, real, part_of=StreamOrder())
            accumulate_in_torch(tensor, state, order and order + i, extras)


def _add_in_torch(
    state: State, tensor: Tensor, order: int = 0, extras: Extras | None = None
) -> None:
    extras = extras or _NO_EXTRAS
    if isinstance(state.streams, CudaStreamOrder):
        state.streams.join(extras.loss_scale, extras.mask)
    # Torch ops read, change and write back, which two streams must not do at once.
    with state.streams.exclusive():
        accumulate_in_torch(tensor, state, order, extras)
