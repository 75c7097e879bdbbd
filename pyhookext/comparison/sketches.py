"""A few elements of each tensor in each layout, by which its counterpart is found."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.comparison.layouts import WHOLE, Layout, Shape, layouts
from pyhookext.comparison.trace import Key

_SAMPLES = 128
# Level and scale only decide between tensors of the same pattern.
_LEVEL_WEIGHT = 0.1
# Distances within this factor, or this near zero, are a tie. The earlier tensor wins it.
_TIE, _NOTHING = 1.05, 1e-6
_MOST_DISTANCES = 2**21


class Part(NamedTuple):
    key: Key
    layout: Layout = WHOLE

    def __str__(self) -> str:
        return f"{self.key}{self.layout}"


class Sketches:
    """Of one run. `others` are the shapes in the other model."""

    def __init__(self, others: Collection[Shape], *, of_weights: bool = False) -> None:
        self._others, self._of_weights = others, of_weights
        self._plans: dict[Shape, tuple[list[Layout], Tensor]] = {}
        self._shapes: dict[Key, Shape] = {}
        self._samples: dict[Key, Tensor] = {}
        self._features: dict[Key, Tensor] = {}

    def add(self, key: Key, tensor: Tensor) -> None:
        shape = self._shapes[key] = tuple(tensor.shape)
        if shape not in self._plans:
            chosen = layouts(shape, self._others, of_weight=self._of_weights)
            places = [x.flat_places(shape, _places(math.prod(x.shape(shape)))) for x in chosen]
            self._plans[shape] = chosen, torch.stack(places)
        self._samples[key] = tensor.take(self._plans[shape][1].to(tensor.device))

    def layouts(self, key: Key) -> list[Layout]:
        return self._plans[self._shapes[key]][0]

    def samples(self, part: Part) -> Tensor:
        return self._samples[part.key][self.layouts(part.key).index(part.layout)].cpu()

    def features(self, parts: Sequence[Part]) -> Tensor:
        return _features(torch.stack([self.samples(each).double() for each in parts]))


def mutually_nearest(a: Tensor, b: Tensor, limit: float) -> Iterator[tuple[int, int, float]]:
    """The rows of `a` and `b` that are each other's nearest, ties included, and their distance."""
    step = max(_MOST_DISTANCES // len(b), 1)
    least = torch.full((len(b),), math.inf, dtype=b.dtype, device="cpu")
    found = []
    for start in range(0, len(a), step):
        distances = torch.cdist(a[start : start + step], b)
        least = least.minimum(distances.amin(0))
        reach = (distances.amin(1, keepdim=True) * _TIE + _NOTHING).clamp_max(limit)
        rows, columns = (distances <= reach).nonzero(as_tuple=True)
        found.append((rows + start, columns, distances[rows, columns]))
    rows, columns, distances = map(torch.cat, zip(*found, strict=True))
    mutual = distances <= least[columns] * _TIE + _NOTHING
    # Ties get one distance, so that their order decides.
    return zip(*(x[mutual].tolist() for x in (rows, columns, least[columns])), strict=True)


@functools.lru_cache(256)
def _places(size: int) -> Tensor:
    if size <= _SAMPLES:
        return torch.arange(_SAMPLES, device="cpu") % size
    return torch.randint(
        size, (_SAMPLES,), generator=torch.Generator().manual_seed(0), device="cpu"
    )


def _features(samples: Tensor) -> Tensor:
    """Unrelated tensors lie 1.4 apart. Outliers are damped, as neighbouring layers share them."""
    samples = samples.nan_to_num(0).clamp(-1e30, 1e30)
    scale = samples.abs().where(samples != 0, math.nan).nanmedian(1, keepdim=True).values
    scale = scale.nan_to_num(1e-30)
    damped = (samples / scale).asinh().clamp(-4, 4)
    level = damped.mean(1, keepdim=True)
    pattern = torch.nn.functional.normalize(damped - level, eps=1e-9)
    # A constant has only its value to be known by.
    weight = torch.where(pattern.norm(dim=1, keepdim=True) < 0.5, 1e3, _LEVEL_WEIGHT)
    return torch.cat([pattern, weight * level, weight * scale.log()], 1)
