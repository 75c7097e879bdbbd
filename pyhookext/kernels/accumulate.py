"""Adds a dense tensor to a state, natively where there is a kernel."""

import math
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pyhookext.kernels import backends, moments, native
from pyhookext.kernels.binning import Bins, counter_indices
from pyhookext.kernels.state import State

# Bounds the temporaries of the torch path, whatever the size of the input.
_CHUNK_ELEMENTS = 2**20
_merging = threading.Lock()


def accumulator(state: State) -> Callable[[Tensor], None]:
    """A function that adds a tensor to `state`, with every choice made ahead of the hot path."""
    if not backends.is_native(state.words.device):
        return lambda tensor: _accumulate_in_torch(tensor, state)
    op, words, counters, bins = native.accumulate, state.words, state.counters, state.binning
    if isinstance(bins, Bins):
        return lambda tensor: op(tensor, words, counters, bins.n, bins.low, bins.high)
    return lambda tensor: op(tensor, words, counters)


def _accumulate_in_torch(tensor: Tensor, state: State) -> None:
    if tensor.numel() == 0:
        return
    distinct = tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]
    repeats = tensor.numel() // distinct.numel()
    for chunk in _chunks(distinct):
        values = chunk.to(state.real).flatten()
        finite = values.isfinite()
        cleaned = values.where(finite, 0)
        added = _moments_of(values, cleaned, finite, repeats)
        with _merging:
            state.words.copy_(moments.pack(moments.merged(state.moments, added), state.real))
            if state.binning and state.counters is not None:
                indices = counter_indices(state.binning, cleaned)
                state.counters.scatter_add_(0, indices, finite * repeats)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= _CHUNK_ELEMENTS:
        yield tensor
        return
    outermost = max(range(tensor.dim()), key=lambda dim: (tensor.size(dim) > 1, tensor.stride(dim)))
    for half in tensor.chunk(2, outermost):
        yield from _chunks(half)


def _moments_of(values: Tensor, cleaned: Tensor, finite: Tensor, repeats: int) -> moments.Moments:
    kinds = (finite, values == 0, values.isnan(), values == math.inf, values == -math.inf)
    counts = [kind.sum() for kind in kinds]
    low, high = values.where(finite, math.inf).min(), values.where(finite, -math.inf).max()

    # A power of two brings the largest magnitude near 1, so that squares stay in range.
    limit = -math.log2(torch.finfo(values.dtype).tiny)
    magnitudes = cleaned.abs()
    scale = magnitudes.max().log2().floor().clamp(-limit, limit).exp2()
    scaled = cleaned / scale
    mean = (scaled.sum() / counts[0]).clamp(low / scale, high / scale)
    spread = ((scaled - mean).where(finite, 0).square().sum() / counts[0]).sqrt()

    reals = (mean * scale, spread * scale, magnitudes.sum() * repeats, low, high)
    return moments.Moments(*(count * repeats for count in counts), *reals)
