"""The figures that users read, derived from moments of any shape."""

import math

import torch
from torch import Tensor

from pyhookext.kernels.moments import Moments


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
        "count": moments.finite + moments.nan + moments.posinf + moments.neginf,
        "nan": moments.nan.clone(),
        "posinf": moments.posinf.clone(),
        "neginf": moments.neginf.clone(),
        "zeros": moments.zeros.clone(),
        **{name: value.where(some, math.nan) for name, value in undefined_when_empty.items()},
        "l1": moments.l1.where(some, 0),
        "l2": (rms * finite.sqrt()).where(some, 0),
    }
