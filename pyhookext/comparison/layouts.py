"""The ways in which one model's tensor can lie within another's: permuted, or a slice of it."""

import functools
import itertools
import math
import operator
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]
# A key or a value is at least this share of a fused projection.
_LEAST_SHARE = 1 / 18
_MOST_PERMUTED_DIMS = 4


class Layout(NamedTuple):
    """A slice of one dimension, and then another order of the dimensions. Either may be empty."""

    dim: int = 0
    start: int = 0
    length: int = 0
    order: tuple[int, ...] = ()

    def of(self, tensor: Tensor) -> Tensor:
        if self.length:
            tensor = tensor.narrow(self.dim, self.start, self.length)
        return tensor.permute(self.order) if self.order else tensor

    def shape(self, whole: Shape) -> Shape:
        if self.length:
            whole = (*whole[: self.dim], self.length, *whole[self.dim + 1 :])
        return tuple(whole[dim] for dim in self.order) if self.order else whole

    def flat_places(self, whole: Shape, places: Tensor) -> Tensor:
        """Where the elements at these row-major places of the part lie in the whole."""
        if self == WHOLE:
            return places
        strides = [math.prod(whole[dim + 1 :]) for dim in range(len(whole))]
        found = places.new_full(places.shape, self.start * strides[self.dim])
        dims = zip(self.order or range(len(whole)), self.shape(whole), strict=True)
        for dim, size in reversed(list(dims)):
            found, places = found + places % size * strides[dim], places // size
        return found

    def overlaps(self, other: "Layout") -> bool:
        if not (self.length and other.length and self.dim == other.dim):
            return True
        return self.start < other.start + other.length and other.start < self.start + self.length

    def __str__(self) -> str:
        part = f"[{':, ' * self.dim}{self.start}:{self.start + self.length}]" * bool(self.length)
        return part + f".permute{self.order}" * bool(self.order)


WHOLE = Layout()


@functools.lru_cache(4096)
def reshapes_to(a: Shape, b: Shape) -> bool:
    """Whether one is the other with neighbouring dimensions merged."""
    x, y = ({1, *itertools.accumulate(each, operator.mul)} for each in (a, b))
    return max(x) == max(y) and (x <= y or y <= x)


def layouts(shape: Shape, others: Collection[Shape], *, of_weight: bool) -> list[Layout]:
    """The whole tensor, and each other layout of it that has the shape of one of the `others`."""
    by_size: dict[int, list[Shape]] = {}
    for each in others:
        by_size.setdefault(math.prod(each), []).append(each)
    found = [WHOLE]
    # Features come last, but first in a weight and second in an image.
    dims = {len(shape) - 1, 0 if of_weight else int(len(shape) > 2) or len(shape) - 1}
    for part in (WHOLE, *_slices(shape, sorted(dims) if shape else (), by_size)):
        peers = by_size.get(math.prod(part.shape(shape)), [])
        for order in _orders(part.shape(shape)) if peers else ():
            layout = part._replace(order=order)
            if layout != WHOLE and any(reshapes_to(layout.shape(shape), x) for x in peers):
                found.append(layout)
    return found


def _slices(shape: Shape, dims: Collection[int], sizes: Collection[int]) -> Iterator[Layout]:
    for dim in dims:
        width = shape[dim]
        for size in sizes:
            length, rest = divmod(size * width, math.prod(shape))
            if not rest and width * _LEAST_SHARE <= length < width:
                starts = {0, length, width - 2 * length, width - length}
                fitting = sorted(x for x in starts if 0 <= x <= width - length)
                yield from (Layout(dim, start, length) for start in fitting)


def _orders(shape: Shape) -> Iterator[tuple[int, ...]]:
    yield ()
    ones, dims = ([d for d, n in enumerate(shape) if (n > 1) == big] for big in (False, True))
    if len(dims) <= _MOST_PERMUTED_DIMS:
        for order in itertools.islice(itertools.permutations(dims), 1, None):
            yield (*ones, *order)
