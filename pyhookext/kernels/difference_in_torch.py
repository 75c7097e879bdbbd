"""The `difference` op in plain torch ops, for devices without a kernel."""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.kernels import moments

# Bounds the temporaries, whatever the size of the inputs.
_CHUNK_ELEMENTS = 2**18


class Record(NamedTuple):
    """The fields of csrc/core/difference.h. A spread is a population standard deviation."""

    finite: int
    mismatched: int
    max_index: int
    mean_a: float
    mean_b: float
    spread_a: float
    spread_b: float
    correlation: float
    rms_difference: float
    max_difference: float

    @classmethod
    def read(cls, words: Tensor) -> "Record":
        return cls._make(struct.unpack("3q7d", struct.pack("10q", *words.tolist())))


WORDS = len(Record._fields)


def difference_in_torch(a: Tensor, b: Tensor) -> Tensor:
    """The words of a `Record`, for two tensors that are not empty."""
    device = a.device if moments.real_dtype(a.device) == torch.float64 else "cpu"
    records, start = [], 0
    for pair in zip(_chunks(a.detach()), _chunks(b.detach()), strict=True):
        x, y = (each.to(device).double().flatten() for each in pair)
        records.append(_of_chunk(x, y, start))
        start += len(x)
    counts, reals = (torch.stack(each, -1) for each in zip(*records, strict=True))
    return _merged(counts, reals)


def _chunks(x: Tensor) -> Iterator[Tensor]:
    """In row-major order."""
    if x.numel() <= _CHUNK_ELEMENTS:
        yield x
        return
    for half in x.squeeze().chunk(2):
        yield from _chunks(half)


def _of_chunk(a: Tensor, b: Tensor, start: int) -> tuple[Tensor, Tensor]:
    finite = a.isfinite() & b.isfinite()
    agree = finite | (a == b) | (a.isnan() & b.isnan())
    gaps = (a - b).abs().where(finite, -1)
    largest, place = gaps.max(0)
    shares, zero = finite.double() / finite.sum().clamp(min=1), a.new_zeros(())
    a, b = a.where(finite, 0), b.where(finite, 0)
    reals = [*_pooled(shares, a, b, zero, zero, zero, gaps.clamp(min=0)), largest]
    return torch.stack([finite.sum(), (~agree).sum(), start + place]), torch.stack(reals)


def _merged(counts: Tensor, reals: Tensor) -> Tensor:
    count, mismatched, places = counts
    largest, chunk = reals[-1].max(0)
    pooled = _pooled(count.double() / count.sum().clamp(min=1), *reals[:-1])
    totals = torch.stack([count.sum(), mismatched.sum(), places.take(chunk)])
    return torch.cat([totals, torch.stack([*pooled, largest.clamp(min=0)]).view(torch.int64)])


def _pooled(shares: Tensor, *groups: Tensor) -> tuple[Tensor, ...]:
    """Groups, each with its means, spreads, correlation and RMS difference, as one."""
    means_a, means_b, spreads_a, spreads_b, correlations, rms_differences = groups
    mean_a, spread_a, between_a, within_a = _standardised(shares, means_a, spreads_a)
    mean_b, spread_b, between_b, within_b = _standardised(shares, means_b, spreads_b)
    correlation = shares.dot(between_a * between_b + correlations * within_a * within_b)
    scale = _scale_of(rms_differences)
    rms_difference = shares.dot((rms_differences / scale).square()).sqrt() * scale
    return mean_a, mean_b, spread_a, spread_b, correlation, rms_difference


def _standardised(shares: Tensor, means: Tensor, spreads: Tensor) -> tuple[Tensor, ...]:
    """The pooled mean and spread, then each group's offset and spread in units of that spread."""
    scale = torch.maximum(_scale_of(means), _scale_of(spreads))
    means, spreads = means / scale, spreads / scale
    # Around a value that is there, so that a constant has no spread at all.
    shift = means.take(shares.argmax())
    mean = shift + shares.dot(means - shift)
    offsets = (means - mean).where(shares > 0, 0)
    spread = shares.dot(offsets.square() + spreads.square()).sqrt()
    unit = spread.where(spread > 0, math.inf)
    return mean * scale, spread * scale, offsets / unit, spreads / unit


def _scale_of(values: Tensor) -> Tensor:
    """A power of two that brings the largest magnitude near 1, so that squares stay in range."""
    return values.abs().amax().log2().floor().clamp(-1022, 1022).exp2()
