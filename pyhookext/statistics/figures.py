"""The figures that users read, derived from moments of any shape."""

import math
from dataclasses import dataclass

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


def figures(moments: Moments) -> dict[str, Tensor]:
    finite = moments.finite.to(moments.mean.dtype)
    rms = torch.hypot(moments.mean, moments.spread)
    some = moments.finite > 0
    undefined_when_empty = {
        "mean": moments.mean,
        "std": (moments.spread * (finite / (finite - 1)).sqrt()).where(finite > 1, math.nan),
        "min": moments.min,
        "max": moments.max,
        "absmax": torch.maximum(moments.min.abs(), moments.max.abs()),
        "rms": rms,
    }
    return {
        "count": count_of(moments),
        "nan": moments.nan.clone(),
        "posinf": moments.posinf.clone(),
        "neginf": moments.neginf.clone(),
        "zeros": moments.zeros.clone(),
        **{name: value.where(some, math.nan) for name, value in undefined_when_empty.items()},
        "l1": moments.l1.where(some, 0),
        "l2": (rms * finite.sqrt()).where(some, 0),
    }
