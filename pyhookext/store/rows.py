"""The rows of one layer, as a `Dataset` and in batches."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from pyhookext.arguments import whole_number
from pyhookext.errors import Error, InvalidTypeError, InvalidValueError, type_name
from pyhookext.statistics.stats import Stats
from pyhookext.store import statistics
from pyhookext.store.shards import IndexedRows, StreamReader

# Far below the 65,530 mappings that Linux allows a process.
_MAPPED_AT_ONCE = 4096
# A shuffle mixes at least this many stretches of neighbouring rows at a time.
_STRETCHES, _STRETCH_ROWS = 1024, 32
BUFFER_BYTES = 2**27
# What the indices of a row take while it is shuffled.
_BYTES_PER_INDEX = 64


class RowIndexError(Error, IndexError):
    """There is no row of that number."""


class Maps:
    """The shards that were read last. A copy, such as a spawned worker gets, starts empty."""

    def __init__(self, most: int = _MAPPED_AT_ONCE) -> None:
        self.open = functools.lru_cache(most)(StreamReader.map)

    def __reduce__(self) -> tuple[Any, ...]:
        return Maps, ()


class Rows(Dataset[Tensor]):
    """`rows[i]` is a copy of one row. A slice, a list or a tensor of indices gives several."""

    def __init__(self, name: str, readers: list[StreamReader], maps: Maps) -> None:
        self._name, self._readers, self._maps = name, readers, maps
        parts = [each.part for each in readers]
        self._starts = [0, *itertools.accumulate(part.rows for part in parts)]
        self._ends = torch.tensor(self._starts[1:], device="cpu")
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
            reader, at = self._readers[number], indices[None] - self._starts[number]
            row: Tensor = reader.read(self._maps.open(reader), at).rows[0]
            return row
        ascending, order = indices.sort()
        rows: Tensor = self._gather(ascending, self._maps).rows
        return rows if torch.equal(ascending, indices) else rows.index_select(0, order.argsort())

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        """What a DataLoader calls for a whole batch."""
        return [self[i] for i in indices] if self.row_shape is None else list(self[indices])

    @property
    def samples(self) -> Tensor:
        """The index of each row's sample. It is read anew each time."""
        return torch.cat([each.fields("samples")[0] for each in self._readers])

    @property
    def tokens(self) -> Tensor | None:
        """The position of each row in its sample, or None where rows are samples."""
        if not self.masked:
            return None
        return torch.cat([each.fields("tokens")[0] for each in self._readers])

    def stats(self) -> Stats:
        """Of all rows, as they were before any cast."""
        return statistics.merged(self._readers)

    def batches(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        indices: bool = False,
        buffer_bytes: int = BUFFER_BYTES,
    ) -> Iterator[Any]:
        """Every row once, `batch_size` at a time. With `indices`, as `(rows, samples, tokens)`.

        The order of a shuffle depends on the seed and the number of rows alone. It is read
        `buffer_bytes` at a time.
        """
        size, seed = whole_number("batch_size", batch_size, 1), whole_number("seed", seed, 0)
        row_bytes = math.prod(self._regular_shape()) * self.dtype.itemsize + _BYTES_PER_INDEX
        per_buffer = max(whole_number("buffer_bytes", buffer_bytes, 1) // row_bytes // size, 1)
        batches = self._shuffled(size, per_buffer, seed) if shuffle else self._in_order(size)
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

    def _shuffled(self, size: int, per_buffer: int, seed: int) -> Iterator[IndexedRows]:
        buffer = self._empty(min(size * per_buffer, len(self)))
        for drawn in _shuffled_indices(len(self), size * per_buffer, seed):
            # They are read in the order of the files.
            ascending, order = drawn.sort()
            places = order.scatter(0, order, torch.arange(len(order), device="cpu"))
            rows, samples, tokens = self._gather(ascending, Maps(0), buffer[: len(drawn)])
            for some in places.split(min(size, len(places))):
                picked = rows.index_select(0, some)
                yield IndexedRows(picked, samples[some], None if tokens is None else tokens[some])

    def _empty(self, count: int) -> Tensor:
        return torch.empty((count, *self._regular_shape()), dtype=self.dtype, device="cpu")

    def _gather(self, ascending: Tensor, maps: Maps, into: Tensor | None = None) -> IndexedRows:
        rows = self._empty(len(ascending)) if into is None else into
        numbers = torch.bucketize(ascending, self._ends, right=True)
        numbers, counts = numbers.unique_consecutive(return_counts=True)
        samples, tokens, end = [ascending[:0]], [ascending[:0]], 0
        for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            share = slice(end, end := end + count)
            reader, at = self._readers[number], ascending[share] - self._starts[number]
            found = reader.read(maps.open(reader), at, into=rows[share])
            samples.append(found.samples)
            tokens += [] if found.tokens is None else [found.tokens]
        return IndexedRows(rows, torch.cat(samples), torch.cat(tokens) if self.masked else None)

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
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            indices = torch.as_tensor(None if isinstance(index, tuple) else index, device="cpu")
            if indices.dtype == torch.bool and indices.shape == (len(self),):
                return indices.nonzero().flatten()
            is_whole = not (indices.is_floating_point() or indices.dtype == torch.bool)
            if indices.dim() < 2 and (is_whole or not indices.numel()):
                indices = indices.long()
                for each in indices[(indices < -len(self)) | (indices >= len(self))][:1]:
                    raise RowIndexError(f"{self._name!r} has {len(self):,} rows, so no row {each}.")
                return indices % max(len(self), 1)
        raise InvalidTypeError(
            "Expected a row's number, a slice, a list of numbers or one bool per row, but found "
            f"another {type_name(index)}."
        )


def _shuffled_indices(count: int, size: int, seed: int) -> Iterator[Tensor]:
    """A permutation, `size` at a time. The width of the rows has no say, so all layers get it."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    starts = torch.randperm(-(-count // _STRETCH_ROWS), generator=generator, device="cpu")
    offsets, waiting, left = torch.arange(_STRETCH_ROWS, device="cpu"), list[Tensor](), count
    for some in starts.tensor_split(max(len(starts) // _STRETCHES, 1)):
        drawn = (some[:, None] * _STRETCH_ROWS + offsets).flatten()
        drawn = drawn[drawn < count]
        waiting.append(drawn[torch.randperm(len(drawn), generator=generator, device="cpu")])
        while left and sum(map(len, waiting)) >= (due := min(size, left)):
            ready = torch.cat(waiting) if len(waiting) > 1 else waiting[0]
            yield ready[:due]
            waiting, left = [ready[due:]], left - due
