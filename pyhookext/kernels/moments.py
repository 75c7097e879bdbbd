"""The record of csrc/core/moments.h and its merge, in torch ops that never sync."""

import functools
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """One tensor per field, all of one shape. `spread` is the population standard deviation."""

    finite: Tensor
    zeros: Tensor
    nan: Tensor
    posinf: Tensor
    neginf: Tensor
    mean: Tensor
    spread: Tensor
    l1: Tensor
    min: Tensor
    max: Tensor


WORDS = len(Moments._fields)
COUNTS = Moments._fields.index("mean")
NONFINITE = slice(Moments._fields.index("nan"), COUNTS)
_AS_WORDS, _AS_FIELDS = struct.Struct(f"{WORDS}q"), struct.Struct(f"{COUNTS}q{WORDS - COUNTS}d")
unpack_bytes = _AS_FIELDS.unpack_from


@functools.cache
def real_dtype(device: torch.device) -> torch.dtype:
    """A device without float64, such as Apple's or Intel Arc, holds a float32 in each word."""
    if device.type not in ("cpu", "cuda"):
        try:
            # Some refuse to allocate it, and others only to compute with it.
            torch.ones(1, dtype=torch.float64, device=device).sqrt()
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def _reals(words: Tensor, real: torch.dtype) -> Tensor:
    return words[..., COUNTS:WORDS].view(real)[..., :: 8 // real.itemsize]


def unpack(words: Tensor, real: torch.dtype = torch.float64) -> Moments:
    """The fields of the int64 records with which the last dimension starts."""
    return Moments(*words[..., :COUNTS].unbind(-1), *_reals(words, real).unbind(-1))


def unpack_to_numbers(words: Tensor) -> tuple[Any, ...]:
    """The fields of one record in the host's layout, without a torch op for each."""
    return unpack_bytes(_AS_WORDS.pack(*words.tolist()[:WORDS]))


def pack(moments: Moments, real: torch.dtype = torch.float64) -> Tensor:
    words = moments.finite.new_zeros((*moments.finite.shape, WORDS))
    words[..., :COUNTS] = torch.stack(moments[:COUNTS], -1)
    _reals(words, real).copy_(torch.stack(moments[COUNTS:], -1))
    return words


def merged(a: Moments, b: Moments) -> Moments:
    counts = [x + y for x, y in zip(a[:COUNTS], b[:COUNTS], strict=True)]
    real = a.mean.dtype
    share_a, share_b = (each.finite.to(real) / counts[0].to(real) for each in (a, b))
    half_gap = 0.5 * b.mean - 0.5 * a.mean
    within = torch.hypot(share_a.sqrt() * a.spread, share_b.sqrt() * b.spread)
    both = (
        a.mean + share_b * half_gap + share_b * half_gap,
        torch.hypot(within, 2 * (share_a * share_b).sqrt() * half_gap),
        a.l1 + b.l1,
        torch.minimum(a.min, b.min),
        torch.maximum(a.max, b.max),
    )
    only_a, only_b = b.finite == 0, a.finite == 0
    reals = [
        torch.where(only_a, of_a, torch.where(only_b, of_b, of_both))
        for of_a, of_b, of_both in zip(a[COUNTS:], b[COUNTS:], both, strict=True)
    ]
    return Moments(*counts, *reals)


def merged_words(a: Tensor, b: Tensor, real: torch.dtype = torch.float64) -> Tensor:
    return pack(merged(unpack(a, real), unpack(b, real)), real)


def as_float64(words: Tensor, real: torch.dtype) -> Tensor:
    """Records that have reached the host, in the host's layout."""
    return words if real == torch.float64 else pack(unpack(words, real))


def count_of(moments: Moments) -> Tensor:
    return moments.finite + moments.nan + moments.posinf + moments.neginf
