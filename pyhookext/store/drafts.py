"""The shard that is being filled.

What computes runs on the caller's thread and the model's device, with no sync. `write` only joins
bytes: a second thread that ran parallel torch ops would take cores from the model.
"""

import ctypes
import dataclasses
import hashlib
import itertools
import math
import time

import torch
from torch import Tensor

from pyhookext.files import file_errors
from pyhookext.hooks.sites import Site
from pyhookext.kernels.accumulate import Extras, accumulator
from pyhookext.kernels.binning import Bins, LogBins
from pyhookext.kernels.state import State
from pyhookext.store.cutting import Piece
from pyhookext.store.fingerprints import row_sums
from pyhookext.store.manifest import Manifest, Part, Shard, Stream
from pyhookext.store.shards import Contents, write_shard
from pyhookext.store.transfers import Transfers

# Roughly what a tensor takes beside its elements, so that tiny batches fill a shard too.
_BYTES_PER_TENSOR = 512


class _Column:
    """One stream's share of a draft."""

    def __init__(self, first: Piece, dtype: torch.dtype | None, transfers: Transfers) -> None:
        self._dtype, self._transfers = dtype, transfers
        self._state = State.empty(first.rows.device, LogBins(), _channel_count(first))
        # One bin that spans the range of `dtype`: what lies outside it overflows.
        self._range: State | None = None
        self._rows: list[Tensor] = []
        self._checks: list[Tensor] = []
        self._samples: list[Tensor] = []
        self._tokens: list[Tensor] = []

    def add(self, piece: Piece) -> int:
        """Returns the number of bytes that it has grown by."""
        rows, selection, channel_dim = piece
        if self._state.channels is not None and len(self._state.channels) != _channel_count(piece):
            self._state = dataclasses.replace(self._state, channels=None)
        extras = Extras(channels=self._state.channels, channel_dim=channel_dim or 0)
        accumulator(self._state)(rows, 0, extras)
        rows = self._cast(rows)
        checks = row_sums(rows) + selection.salts.to(rows.device, non_blocking=True)
        self._rows.append(self._transfers.start(rows))
        self._checks.append(self._transfers.start(checks))
        self._samples.append(selection.samples)
        if selection.tokens is not None:
            self._tokens.append(selection.tokens)
        return rows.nbytes + 3 * checks.nbytes + 4 * _BYTES_PER_TENSOR

    def seal(self) -> None:
        self._state = self._sent(self._state)
        self._range = self._range and self._sent(self._range)

    def joined(self) -> tuple[Contents, Part]:
        """Gives up the rows."""
        groups = itertools.groupby(self._rows, lambda rows: (rows.shape[1:], rows.dtype))
        runs, self._rows = [_join(list(group)) for _, group in groups], []
        samples, tokens = _join(self._samples), _join(self._tokens) if self._tokens else None
        outside = self._range.counters if self._range else None
        part = Part(
            rows=len(samples),
            shape=tuple(runs[0].shape[1:]) if len(runs) == 1 else None,
            dtype=runs[0].dtype,
            masked=tokens is not None,
            overflows=0 if outside is None else int(outside[0] + outside[-1]),
        )
        return Contents(runs, samples, tokens, _join(self._checks), self._state.to_host()), part

    def _cast(self, rows: Tensor) -> Tensor:
        if self._dtype is None or not rows.is_floating_point():
            return rows
        largest = torch.finfo(self._dtype).max
        if largest < torch.finfo(rows.dtype).max:
            self._range = self._range or State.empty(rows.device, Bins(1, -largest, largest))
            accumulator(self._range)(rows)
        return rows.to(self._dtype)

    def _sent(self, state: State) -> State:
        tensors = {name: value for name, value in vars(state).items() if isinstance(value, Tensor)}
        sent = {name: self._transfers.start(tensor) for name, tensor in tensors.items()}
        return dataclasses.replace(state, **sent)  # type: ignore[arg-type]


class Draft:
    def __init__(self, number: int, dtype: torch.dtype | None) -> None:
        self.number, self.batches, self.nbytes = number, 0, 0
        self.begun = time.monotonic()
        # False if an interrupt came in the middle of a batch.
        self.is_whole = True
        self._dtype, self._transfers, self._digest = dtype, Transfers(), hashlib.sha256()
        self._columns: dict[Stream, _Column] = {}
        self._skipped: dict[Site, str] = {}

    @property
    def data(self) -> str:
        """The digest of its batches."""
        return self._digest.hexdigest()[:24]

    def add(self, digest: str, pieces: dict[Stream, Piece]) -> None:
        self.is_whole = False
        for stream, piece in pieces.items():
            if stream not in self._columns:
                self._columns[stream] = _Column(piece, self._dtype, self._transfers)
            self.nbytes += self._columns[stream].add(piece)
        self._digest.update(digest.encode())
        self.batches += 1
        self.is_whole = True

    def seal(self, skipped: dict[Site, str]) -> None:
        """From here on it belongs to the thread that writes."""
        self._skipped = dict(skipped)
        for column in self._columns.values():
            column.seal()

    def write(self, manifest: Manifest) -> Shard:
        self._transfers.wait()
        contents, parts = {}, {}
        for stream, column in self._columns.items():
            contents[stream], parts[stream] = column.joined()
        path = manifest.shard_path(self.number)
        with file_errors("write", path):
            manifest.begin()
            header, size = write_shard(path, contents)
            shard = Shard(self.number, self.batches, self.data, header, size, parts, self._skipped)
            manifest.add(shard)
        return shard


def _channel_count(piece: Piece) -> int | None:
    return None if piece.channel_dim is None else piece.rows.size(piece.channel_dim) or None


def _join(tensors: list[Tensor]) -> Tensor:
    """`torch.cat` of contiguous host tensors, on this thread alone."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    shape = sum(map(len, tensors)), *first.shape[1:]
    joined = torch.empty(shape, dtype=first.dtype, device="cpu")
    address = joined.data_ptr()
    for tensor in tensors if math.prod(shape) else ():
        ctypes.memmove(address, tensor.data_ptr(), tensor.nbytes)
        address += tensor.nbytes
    return joined
