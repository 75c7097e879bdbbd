"""The `accumulate` op in plain torch ops that never sync, for devices without a kernel."""

import math
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.kernels import moments, site_state
from pyhookext.kernels.binning import counter_indices
from pyhookext.kernels.state import State

# Bounds the temporaries, whatever the size of the input.
_CHUNK_ELEMENTS = 2**20
# Held by whatever reads, changes and writes back a record in several ops.
merging = threading.Lock()


class Extras(NamedTuple):
    """The op's last arguments, all on the input's device."""

    # A GradScaler's, to take out of the values.
    loss_scale: Tensor | None = None
    # Bool, with the sizes of the input's leading dimensions.
    mask: Tensor | None = None
    # A record of moments for each index along `channel_dim`, which is not negative.
    channels: Tensor | None = None
    channel_dim: int = 0


class _Chunk(NamedTuple):
    values: Tensor
    kept: Tensor
    channels: Tensor | None


def accumulate_in_torch(tensor: Tensor, state: State, order: int, extras: Extras) -> None:
    if tensor.numel() == 0:
        return
    scale, mask, channels, dim = extras
    is_account = len(state.words) == site_state.WORDS
    kept = state.words[site_state.PAUSED] == 0 if is_account else state.words.new_ones(()).bool()
    if mask is not None:
        kept = kept & mask[(..., *[None] * (tensor.dim() - mask.dim()))]
    kept = kept.expand_as(tensor)
    distinct = tuple(
        slice(None if any(steps) or (channels is not None and axis == dim) else 1)
        for axis, steps in enumerate(zip(tensor.stride(), kept.stride(), strict=True))
    )
    whole = _Chunk(tensor.detach()[distinct], kept[distinct], channels)
    repeats = tensor.numel() // whole.values.numel()
    counted_order = order if scale is None else (scale.reshape(()) <= 1) * order

    for chunk in _chunks(whole, dim):
        values = _as_real(chunk.values, scale, state.real)
        added = _moments_of(values.flatten(), chunk.kept.flatten(), repeats)
        with merging:
            _merge_into(state.words[site_state.RUNNING], added, state.real)
            if is_account:
                site_state.note_onsets(state.words, added, counted_order)
            if chunk.channels is not None:
                rows = [x.movedim(dim, 0).reshape(x.size(dim), -1) for x in (values, chunk.kept)]
                _merge_into(chunk.channels, _moments_of(rows[0], rows[1], repeats), state.real)
            if state.binning and state.counters is not None:
                counted = (values.isfinite() & chunk.kept).flatten()
                indices = counter_indices(state.binning, values.flatten().where(counted, 0))
                # Some devices scatter in 32 bits whatever the dtype, which a chunk's counts fit.
                counts = torch.zeros_like(state.counters).scatter_add_(0, indices, counted.long())
                state.counters.add_(counts * repeats)


def _as_real(values: Tensor, loss_scale: Tensor | None, real: torch.dtype) -> Tensor:
    if loss_scale is not None:
        factor = loss_scale.reshape(()).to(real).reciprocal().float()
        values = (values if values.dtype == torch.float64 else values.float()) * factor
    return values.to(real)


def _merge_into(words: Tensor, added: moments.Moments, real: torch.dtype) -> None:
    words.copy_(moments.pack(moments.merged(moments.unpack(words, real), added), real))


def _chunks(chunk: _Chunk, channel_dim: int) -> Iterator[_Chunk]:
    values, kept, channels = chunk
    if values.numel() <= _CHUNK_ELEMENTS:
        yield chunk
        return
    dim = max(range(values.dim()), key=lambda dim: (values.shape[dim] > 1, values.stride(dim)))
    records = channels.chunk(2) if channels is not None and dim == channel_dim else [channels] * 2
    for half in zip(values.chunk(2, dim), kept.chunk(2, dim), records, strict=True):
        yield from _chunks(_Chunk(*half), channel_dim)


def _moments_of(values: Tensor, kept: Tensor, repeats: int) -> moments.Moments:
    """Along the last dimension."""
    finite = values.isfinite() & kept
    kinds = (finite, values == 0, values.isnan(), values == math.inf, values == -math.inf)
    counts = [(kind & kept).sum(-1) for kind in kinds]
    low, high = values.where(finite, math.inf).amin(-1), values.where(finite, -math.inf).amax(-1)

    # A power of two brings the largest magnitude near 1, so that squares stay in range.
    limit = -math.log2(torch.finfo(values.dtype).tiny)
    cleaned = values.where(finite, 0)
    magnitudes = cleaned.abs()
    scale = magnitudes.amax(-1).log2().floor().clamp(-limit, limit).exp2()
    scaled = cleaned / scale[..., None]
    mean = (scaled.sum(-1) / counts[0]).clamp(low / scale, high / scale)
    spread = ((scaled - mean[..., None]).where(finite, 0).square().sum(-1) / counts[0]).sqrt()

    reals = (mean * scale, spread * scale, magnitudes.sum(-1) * repeats, low, high)
    return moments.Moments._make([*(count * repeats for count in counts), *reals])
