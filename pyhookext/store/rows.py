"""The rows of one layer, as a `Dataset` and in batches."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from pyhookext.arguments import whole_number
from pyhookext.errors import Error, InvalidTypeError, InvalidValueError, type_name
from pyhookext.statistics.stats import Stats
from pyhookext.store.shards import IndexedRows, Location, Mapped

# Far below the 65,530 mappings that Linux allows a process.
_MAPPED_AT_ONCE = 4096
# A shuffle buffer is filled from this many places of the store.
_STRETCHES_PER_BUFFER = 1024
# What the indices of a row take while it is shuffled.
_BYTES_PER_INDEX = 64


class RowIndexError(Error, IndexError):
    """There is no row of that number."""


class Maps:
    """The shards that were read last. A copy, such as a spawned worker gets, starts empty."""

    def __init__(self, most: int = _MAPPED_AT_ONCE) -> None:
        self.open: Callable[[Location], Mapped] = functools.lru_cache(most)(Mapped)

    def __reduce__(self) -> tuple[Any, ...]:
        return Maps, ()


class Rows(Dataset[Tensor]):
    """`rows[i]` is a copy of one row. A slice, a list or a tensor of indices gives several."""

    def __init__(self, locations: list[Location], maps: Maps) -> None:
        self._locations, self._maps, self._name = locations, maps, locations[0].stream.name
        parts = [each.part for each in locations]
        self._starts = [0, *itertools.accumulate(part.rows for part in parts)]
        filled = [part for part in parts if part.rows] or parts
        is_regular = len({(part.shape, part.dtype) for part in filled}) == 1
        # The shape of a row, or None if the rows differ.
        self.row_shape = filled[0].shape if is_regular else None
        self.dtype = filled[0].dtype
        # Whether the rows are tokens, and how many values lay past the range of `dtype`.
        self.masked = parts[0].masked
        self.overflows = sum(part.overflows for part in parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def __repr__(self) -> str:
        shape = "varying shape" if self.row_shape is None else f"shape {self.row_shape}"
        kind = "tokens" if self.masked else "samples"
        return f"<Rows of {self._name!r}: {len(self):,} {kind} of {shape}, {self.dtype}>"

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Tensor:
        indices = self._indices(index)
        if not indices.dim():
            number = bisect.bisect_right(self._starts, int(indices)) - 1
            mapped = self._maps.open(self._locations[number])
            return mapped.read(indices[None] - self._starts[number]).rows[0]
        ascending, order = indices.sort()
        rows = self._gather(ascending, self._maps).rows
        return rows if torch.equal(ascending, indices) else rows.index_select(0, order.argsort())

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        """What a DataLoader calls for a whole batch."""
        return [self[i] for i in indices] if self.row_shape is None else list(self[indices])

    @property
    def samples(self) -> Tensor:
        """The index of each row's sample. It is read anew each time."""
        return torch.cat([Mapped(each).whole("samples") for each in self._locations])

    @property
    def tokens(self) -> Tensor | None:
        """The position of each row in its sample, or None where rows are samples."""
        if not self.masked:
            return None
        return torch.cat([Mapped(each).whole("tokens") for each in self._locations])

    def stats(self) -> Stats:
        """Of all rows, as they were before any cast."""
        states = (Mapped(each).state() for each in self._locations)
        return Stats(functools.reduce(operator.add, states))

    def batches(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        indices: bool = False,
        buffer_bytes: int = 2**27,
    ) -> Iterator[Any]:
        """Every row once, `batch_size` at a time. With `indices`, as `(rows, samples, tokens)`.

        A shuffle draws short stretches of rows from all over the store into a buffer, and mixes
        them there.
        """
        size, seed = whole_number("batch_size", batch_size, 1), whole_number("seed", seed, 0)
        row_bytes = math.prod(self._regular_shape()) * self.dtype.itemsize + _BYTES_PER_INDEX
        capacity = max(whole_number("buffer_bytes", buffer_bytes, 1) // row_bytes, size)
        batches = self._shuffled(size, capacity, seed) if shuffle else self._in_order(size)
        return (
            batch if indices else batch.rows
            for batch in batches
            if len(batch.rows) == size or not drop_last
        )

    def _in_order(self, size: int) -> Iterator[IndexedRows]:
        maps = Maps(1)
        for start in range(0, len(self), size):
            indices = torch.arange(start, min(start + size, len(self)), device="cpu")
            yield self._gather(indices, maps)

    def _shuffled(self, size: int, capacity: int, seed: int) -> Iterator[IndexedRows]:
        generator = torch.Generator().manual_seed(seed % 2**64)
        stretch = max(capacity // _STRETCHES_PER_BUFFER, 1)
        starts = torch.randperm(-(-len(self) // stretch), generator=generator, device="cpu")
        offsets, left = torch.arange(stretch, device="cpu"), starts[:0]
        step = -(-capacity // stretch)
        for first in range(0, len(starts), step):
            drawn = (starts[first : first + step, None] * stretch + offsets).flatten()
            drawn = torch.cat([left, drawn[drawn < len(self)]])
            drawn = drawn[torch.randperm(len(drawn), generator=generator, device="cpu")]
            # What does not fill a batch waits for the next buffer.
            ready = len(drawn) if first + step >= len(starts) else len(drawn) // size * size
            left = drawn[ready:]
            # They are read in the order of the files. The one that sorts them is random.
            ascending, order = drawn[:ready].sort()
            yield from _dealt(self._gather(ascending, Maps(0)), order, size)

    def _gather(self, ascending: Tensor, maps: Maps) -> IndexedRows:
        shape = len(ascending), *self._regular_shape()
        rows = torch.empty(shape, dtype=self.dtype, device="cpu")
        numbers = torch.bucketize(ascending, self._ends, right=True)
        numbers, counts = numbers.unique_consecutive(return_counts=True)
        samples, tokens, end = [ascending[:0]], [ascending[:0]], 0
        for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            share = slice(end, end := end + count)
            mapped = maps.open(self._locations[number])
            found = mapped.read(ascending[share] - self._starts[number], into=rows[share])
            samples.append(found.samples)
            tokens += [] if found.tokens is None else [found.tokens]
        return IndexedRows(rows, torch.cat(samples), torch.cat(tokens) if self.masked else None)

    @functools.cached_property
    def _ends(self) -> Tensor:
        return torch.tensor(self._starts[1:], device="cpu")

    def _regular_shape(self) -> tuple[int, ...]:
        if self.row_shape is None:
            raise InvalidValueError(
                f"Expected rows of one shape and dtype to stack, but those of {self._name!r} "
                "differ from batch to batch. Read them one by one or through a DataLoader with a "
                "collate_fn, or collect with mask= to get a row per token."
            )
        return self.row_shape

    def _indices(self, index: Any) -> Tensor:
        """Not negative, and within the rows."""
        if isinstance(index, slice):
            chosen = range(len(self))[index]
            return torch.arange(len(chosen), device="cpu") * chosen.step + chosen.start
        try:
            indices = torch.as_tensor(index, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            indices = None
        if indices is not None and indices.dtype == torch.bool and indices.shape == (len(self),):
            return indices.nonzero().flatten()
        if (
            indices is None
            or isinstance(index, tuple)
            or indices.dim() > 1
            or (indices.numel() and (indices.is_floating_point() or indices.dtype == torch.bool))
        ):
            raise InvalidTypeError(
                "Expected a row's number, a slice, a list of numbers or one bool per row, but "
                f"found another {type_name(index)}."
            )
        indices = indices.long()
        outside = indices[(indices < -len(self)) | (indices >= len(self))]
        if len(outside):
            raise RowIndexError(f"{self._name!r} has {len(self):,} rows, so no row {outside[0]}.")
        return indices % max(len(self), 1)


def _dealt(buffer: IndexedRows, order: Tensor, size: int) -> Iterator[IndexedRows]:
    rows, samples, tokens = buffer
    for start in range(0, len(rows), size):
        some = order[start : start + size]
        yield IndexedRows(
            rows.index_select(0, some), samples[some], None if tokens is None else tokens[some]
        )
