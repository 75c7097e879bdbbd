"""The figures that users read, derived from moments of any shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyhookext.kernels.moments import Moments, count_of


@dataclass(frozen=True, eq=False, repr=False)
class Channels:
    """The counts and floats of `Stats`, as host tensors with one value per channel."""

    count: Tensor
    nan: Tensor
    posinf: Tensor
    neginf: Tensor
    zeros: Tensor
    mean: Tensor
    std: Tensor
    min: Tensor
    max: Tensor
    absmax: Tensor
    rms: Tensor
    l1: Tensor
    l2: Tensor

    def __len__(self) -> int:
        return len(self.count)

    def __repr__(self) -> str:
        return f"Channels({len(self)} values each of {', '.join(vars(self))})"


def _std(moments: Moments) -> Tensor:
    finite = moments.finite.to(moments.mean.dtype)
    return (moments.spread * (finite / (finite - 1)).sqrt()).where(finite > 1, math.nan)


def _rms(moments: Moments) -> Tensor:
    return torch.hypot(moments.mean, moments.spread)


_FORMULAS: dict[str, Callable[[Moments], Tensor]] = {
    "count": count_of,
    "nan": lambda m: m.nan.clone(),
    "posinf": lambda m: m.posinf.clone(),
    "neginf": lambda m: m.neginf.clone(),
    "zeros": lambda m: m.zeros.clone(),
    "mean": lambda m: m.mean.where(m.finite > 0, math.nan),
    "std": _std,
    "min": lambda m: m.min.where(m.finite > 0, math.nan),
    "max": lambda m: m.max.where(m.finite > 0, math.nan),
    "absmax": lambda m: torch.maximum(m.min.abs(), m.max.abs()).where(m.finite > 0, math.nan),
    "rms": lambda m: _rms(m).where(m.finite > 0, math.nan),
    "l1": lambda m: m.l1.where(m.finite > 0, 0),
    "l2": lambda m: (_rms(m) * m.finite.to(m.mean.dtype).sqrt()).where(m.finite > 0, 0),
}
FIGURES = tuple(_FORMULAS)


def figure(moments: Moments, name: str) -> Tensor:
    return _FORMULAS[name](moments)


def figures(moments: Moments) -> dict[str, Tensor]:
    return {name: figure(moments, name) for name in FIGURES}


def scalar_figures(fields: Sequence[Any]) -> dict[str, Any]:
    """`figures` of one record, in Python's arithmetic: on scalars, torch's is 100 times slower."""
    finite, zeros, nan, posinf, neginf, mean, spread, l1, low, high = fields
    if not finite:
        mean = spread = low = high = math.nan
    rms = math.hypot(mean, spread)
    return {
        "count": finite + nan + posinf + neginf,
        "nan": nan,
        "posinf": posinf,
        "neginf": neginf,
        "zeros": zeros,
        "mean": mean,
        "std": spread * math.sqrt(finite / (finite - 1)) if finite > 1 else math.nan,
        "min": low,
        "max": high,
        "absmax": max(abs(low), abs(high)),
        "rms": rms,
        "l1": l1 if finite else 0.0,
        "l2": rms * math.sqrt(finite) if finite else 0.0,
    }
