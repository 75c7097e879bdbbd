"""Fills one shard while a thread writes the one before.

What computes runs on the caller's thread and the model's device, with no sync. The other thread
only joins bytes: if it ran parallel torch ops, it would take cores from the model.
"""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from pyhookext.errors import InvalidValueError, notify
from pyhookext.files import file_errors
from pyhookext.hooks.sites import Site
from pyhookext.kernels.accumulate import Extras, accumulator
from pyhookext.kernels.binning import Bins, LogBins
from pyhookext.kernels.state import State
from pyhookext.store import statistics
from pyhookext.store.batches import Batch
from pyhookext.store.fingerprints import short_digest
from pyhookext.store.manifest import Manifest, Part, Shard, Stream
from pyhookext.store.shards import checksums, run_field, write_shard
from pyhookext.store.splitting import BatchRows, Splitter
from pyhookext.text import counted

# The most work that a kill can cost, where a shard is slow to fill.
_SECONDS_PER_SHARD = 60.0
# Roughly what a batch's tensors take beside their elements, so that tiny ones fill a shard too.
_OVERHEAD_BYTES = 2048
_side_stream = functools.cache(lambda device: torch.cuda.Stream(device))


class _StreamBuffer:
    """One stream's share of a shard."""

    def __init__(self, first: BatchRows, dtype: torch.dtype | None) -> None:
        self._dtype, self._copied = dtype, dict[torch.device, torch.cuda.Event]()
        self._state = State.empty(first.rows.device, LogBins(), first.channels)
        # One bin that spans the range of `dtype`: what lies outside it overflows.
        self._range: State | None = None
        self._fields: dict[str, list[Tensor]] = {}

    def add(self, new: BatchRows) -> int:
        """Returns the number of bytes that it has grown by."""
        rows, samples, tokens, channel_dim = new
        if self._state.channels is not None and len(self._state.channels) != new.channels:
            self._state = dataclasses.replace(self._state, channels=None)
        extras = Extras(channels=self._state.channels, channel_dim=channel_dim or 0)
        accumulator(self._state)(rows, 0, extras)
        if self._dtype and rows.is_floating_point():
            if (largest := torch.finfo(self._dtype).max) < torch.finfo(rows.dtype).max:
                self._range = self._range or State.empty(rows.device, Bins(1, -largest, largest))
                accumulator(self._range)(rows)
            rows = rows.to(self._dtype)
        fields = {"rows": rows, "samples": samples, "checks": checksums(rows, samples, tokens)}
        for field, tensor in (fields if tokens is None else {**fields, "tokens": tokens}).items():
            self._fields.setdefault(field, []).append(self._to_host(tensor))
        return rows.nbytes + 3 * samples.nbytes + _OVERHEAD_BYTES

    def joined(self, stream: Stream) -> tuple[dict[str, Tensor], Part]:
        """Gives up the rows."""
        for event in self._copied.values():
            event.synchronize()
        groups = itertools.groupby(self._fields.pop("rows"), lambda x: (x.shape[1:], x.dtype))
        runs = [_join(list(group)) for _, group in groups]
        fields = {field: _join(tensors) for field, tensors in self._fields.items()}
        fields |= {run_field(number): run for number, run in enumerate(runs)}
        outside = self._range.to_host().counters if self._range else None
        return fields | statistics.encoded(stream, self._state), Part(
            rows=len(fields["samples"]),
            shape=tuple(runs[0].shape[1:]) if len(runs) == 1 else None,
            dtype=runs[0].dtype,
            masked="tokens" in fields,
            overflows=0 if outside is None else int(outside[0] + outside[-1]),
        )

    def _to_host(self, tensor: Tensor) -> Tensor:
        """Copies while the model goes on. Nothing may write `tensor` from here on."""
        if not tensor.is_cuda:
            return tensor.cpu()
        side = _side_stream(tensor.device)
        side.wait_stream(torch.cuda.current_stream(tensor.device))
        # Or the allocator would hand its memory to the next pass before it has been read.
        tensor.record_stream(side)
        with torch.cuda.stream(side):
            copy = tensor.to("cpu", non_blocking=True)
        self._copied[tensor.device] = side.record_event()
        return copy


class ShardBuffer:
    def __init__(self, number: int, dtype: torch.dtype | None) -> None:
        self.number, self._dtype, self.nbytes, self.begun = number, dtype, 0, time.monotonic()
        # Of its batches, with an empty one last if an interrupt came in the middle of a batch.
        self.digests: list[str] = []
        self.streams: dict[Stream, _StreamBuffer] = {}

    @property
    def data(self) -> str:
        return short_digest("".join(self.digests).encode())

    def add(self, digest: str, found: dict[Stream, BatchRows]) -> None:
        self.digests.append("")
        for stream, rows in found.items():
            if stream not in self.streams:
                self.streams[stream] = _StreamBuffer(rows, self._dtype)
            self.nbytes += self.streams[stream].add(rows)
        self.digests[-1] = digest

    def write(self, manifest: Manifest, skipped: dict[Site, str]) -> Shard:
        joined = {stream: each.joined(stream) for stream, each in self.streams.items()}
        path, parts = manifest.shard_path(self.number), {s: x[1] for s, x in joined.items()}
        with file_errors("write", path):
            if not manifest.shards:
                manifest.begin()
            header, size = write_shard(path, {s: x[0] for s, x in joined.items()})
        return Shard(self.number, len(self.digests), self.data, header, size, parts, skipped)


def write_rest(
    manifest: Manifest,
    batches: Iterable[Batch],
    splitter: Splitter,
    dtype: torch.dtype | None,
    shard_bytes: int,
) -> None:
    buffer, overflowed = ShardBuffer(len(manifest.shards), dtype), set[Stream]()
    # A lone run that stores nothing is a mistake, and must not tie the folder to its recipe.
    worth_keeping = bool(manifest.shards) or manifest.place.ranks > 1
    # The queue has one place. A failure stays in it, so that no later shard is listed.
    queue: list[Future[Shard]] = []

    def wait() -> None:
        if queue:
            shard = queue[0].result()
            queue.clear()
            _report_overflows(shard, overflowed)

    def submit() -> None:
        nonlocal buffer
        wait()
        if worth_keeping and buffer.digests and buffer.digests[-1]:
            full, buffer, skipped = (
                buffer,
                ShardBuffer(buffer.number + 1, dtype),
                splitter.skipped.copy(),
            )
            queue.append(thread.submit(lambda: manifest.add(full.write(manifest, skipped))))

    for shard in manifest.shards:
        _report_overflows(shard, overflowed)
    # A killed run may have written a shard that it never listed.
    with file_errors("write", manifest.folder):
        manifest.shard_path(buffer.number).unlink(missing_ok=True)
    with ThreadPoolExecutor(1, "pyhookext-store") as thread:
        try:
            for batch in batches:
                buffer.add(batch.digest, splitter.split(batch))
                worth_keeping |= bool(buffer.streams)
                if (
                    buffer.nbytes >= shard_bytes
                    or time.monotonic() - buffer.begun > _SECONDS_PER_SHARD
                ):
                    submit()
                elif queue and queue[0].done():
                    wait()
        except BaseException:
            # Keep the batches that were done. The first error is the one to raise.
            with contextlib.suppress(Exception):
                submit()
            raise
        submit()
        wait()
    if not worth_keeping:
        name, at = site = splitter.runner.sites.wanted()[0]
        reason = splitter.runner.sites.reason(site, [], "at all")
        raise InvalidValueError(f"No {at} for {name!r}: {reason}")
    manifest.finish()


def _report_overflows(shard: Shard, reported: set[Stream]) -> None:
    for stream, part in shard.parts.items():
        if part.overflows and stream not in reported:
            reported.add(stream)
            notify(
                f"So far {stream} overflows {part.dtype} in {counted(part.overflows, 'value')}, "
                "which are lost. Collect with dtype=torch.bfloat16 or None to keep them."
            )


def _join(tensors: list[Tensor]) -> Tensor:
    """`torch.cat` of contiguous host tensors, on this thread alone."""
    if len(tensors) == 1:
        return tensors[0]
    joined = tensors[0].new_empty((sum(map(len, tensors)), *tensors[0].shape[1:]))
    address = joined.data_ptr()
    for tensor in tensors if joined.numel() else ():
        ctypes.memmove(address, tensor.data_ptr(), tensor.nbytes)
        address += tensor.nbytes
    return joined
