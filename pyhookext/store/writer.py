"""Fills one shard while a thread writes the one before, and takes up an earlier run."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from pyhookext.errors import InvalidValueError, Notice
from pyhookext.store.cutting import Cutter, Piece
from pyhookext.store.drafts import Draft
from pyhookext.store.feed import Batch
from pyhookext.store.folder import ELSEWHERE
from pyhookext.store.manifest import Manifest, Shard, Stream
from pyhookext.store.running import Runner
from pyhookext.store.shards import is_in_place
from pyhookext.text import counted

# The most work that a kill can cost, where a shard is slow to fill.
_SECONDS_PER_SHARD = 60.0


class Writer:
    def __init__(
        self,
        manifest: Manifest,
        runner: Runner,
        cutter: Cutter,
        dtype: torch.dtype | None,
        shard_bytes: int,
    ) -> None:
        self._manifest, self._runner, self._cutter = manifest, runner, cutter
        self._dtype, self._shard_bytes = dtype, shard_bytes
        self._thread = ThreadPoolExecutor(1, "pyhookext-store")
        # The queue has one place. A failure stays in it, so that no later shard is listed.
        self._writing: Future[Shard] | None = None
        self._overflowed: set[Stream] = set()
        # A lone run that stores nothing is a mistake, and must not tie the folder to its recipe.
        self._worth_keeping = bool(manifest.shards) or manifest.place.ranks > 1

    def write_all(self, batches: Iterator[Batch]) -> None:
        with self._thread:
            seen = self._catch_up(batches)
            if self._manifest.finished and next(batches, None) is not None:
                raise self._other_data(f"it is complete with {seen:,}, and this call has more")
            self._go_on(batches)
            self._settle()
        if not self._worth_keeping:
            sites = self._runner.sites
            name, at = site = sites.wanted()[0]
            raise InvalidValueError(f"No {at} for {name!r}: {sites.reason(site, [], 'at all')}")
        self._manifest.finish()

    def _catch_up(self, batches: Iterator[Batch]) -> int:
        """Check the batches that are stored, and make any lost shard anew. Returns their number."""
        seen = 0
        for shard in self._manifest.shards:
            path = self._manifest.shard_path(shard.number)
            lost = not is_in_place(path, shard.header, shard.size)
            draft = Draft(shard.number, self._dtype)
            for batch in itertools.islice(batches, shard.batches):
                if self._runner.is_sharded and not lost:
                    self._runner.run(batch)
                draft.add(batch.digest, self._pieces(batch) if lost else {})
            if draft.batches < shard.batches:
                raise self._other_data(f"this call ends after {seen + draft.batches:,}")
            if draft.data != shard.data:
                among = f"numbers {seen:,} to {seen + shard.batches - 1:,}"
                raise self._other_data(f"they first differ among {among}")
            seen += shard.batches
            if lost:
                self._send(draft)
            else:
                self._report_overflows(shard)
        return seen

    def _go_on(self, batches: Iterator[Batch]) -> None:
        draft = Draft(len(self._manifest.shards), self._dtype)
        try:
            for batch in batches:
                draft.add(batch.digest, self._pieces(batch))
                is_old = time.monotonic() - draft.begun > _SECONDS_PER_SHARD
                if self._worth_keeping and (draft.nbytes >= self._shard_bytes or is_old):
                    self._settle()
                    full, draft = draft, Draft(draft.number + 1, self._dtype)
                    self._send(full)
                elif self._writing and self._writing.done():
                    self._settle()
        except BaseException:
            # Keep the batches that were done. The first error is the one to raise.
            with contextlib.suppress(Exception):
                self._send_rest(draft)
            raise
        self._send_rest(draft)

    def _pieces(self, batch: Batch) -> dict[Stream, Piece]:
        pieces = self._cutter.cut(batch, self._runner.run(batch)) if len(batch.samples) else {}
        self._worth_keeping |= bool(pieces)
        return pieces

    def _send_rest(self, draft: Draft) -> None:
        if draft.batches and draft.is_whole and self._worth_keeping:
            self._send(draft)

    def _send(self, draft: Draft) -> None:
        self._settle()
        draft.seal(self._cutter.skipped)
        self._writing = self._thread.submit(draft.write, self._manifest)

    def _settle(self) -> None:
        if self._writing:
            shard, self._writing = self._writing.result(), None
            self._report_overflows(shard)

    def _report_overflows(self, shard: Shard) -> None:
        for stream, part in shard.parts.items():
            if part.overflows and stream not in self._overflowed:
                self._overflowed.add(stream)
                warnings.warn(
                    f"The {stream.at} of {stream.name!r} overflows {part.dtype}, in "
                    f"{counted(part.overflows, 'value')} so far. Those are not stored as they "
                    "were. Collect with dtype=torch.bfloat16 or None to keep them.",
                    Notice,
                    stacklevel=2,
                )

    def _other_data(self, sign: str) -> InvalidValueError:
        return InvalidValueError(
            f"Cannot resume {self._manifest.folder.parent}: it was collected from other data. "
            f"Expected the same batches and masks, but {sign}. A loader that shuffles or augments "
            f"needs the same seed, and an iterator must start from its beginning. {ELSEWHERE}"
        )
