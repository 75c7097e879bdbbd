"""The states of a monitor's sites on one device: allocated in pages, stepped and read together."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.kernels import backends, moments, native, site_state
from pyhookext.kernels.accumulate import (
    Accumulator,
    TryAdd,
    accumulate_many,
    accumulator,
    plain_accumulator,
)
from pyhookext.kernels.accumulate_in_torch import merging
from pyhookext.kernels.binning import Binning
from pyhookext.kernels.state import State, zero_words
from pyhookext.kernels.streams import StreamOrder, refuse_while_capturing


@dataclass(eq=False)
class SiteBuffers:
    """One site's memory. It never moves, because a CUDA graph may hold its address."""

    # Its place in the table, and that as a page and a row.
    index: int
    page: int
    row: int
    state: State
    add: Accumulator
    channels: Tensor | None = None

    @cached_property
    def add_without_histogram(self) -> Accumulator:
        return accumulator(self._without_histogram())

    @cached_property
    def try_add(self) -> TryAdd:
        return plain_accumulator(self.state)

    @cached_property
    def try_add_without_histogram(self) -> TryAdd:
        return plain_accumulator(self._without_histogram())

    def _without_histogram(self) -> State:
        return replace(self.state, counters=None, binning=None, part_of=self.state.streams)


class Batch(NamedTuple):
    """Sites of one page that take a tensor each in one call."""

    page: int
    rows: list[int]
    counters: list[Tensor]


class SiteTable:
    def __init__(
        self, device: torch.device, binning: Binning | None, every: int, history: int, rows: int
    ) -> None:
        """`rows` is the number of sites expected, and `history` the entries for each."""
        self.device, self.real = device, moments.real_dtype(device)
        self._binning, self._every, self._history_length = binning, every, history
        self._pages = [zero_words(device, rows, site_state.WORDS)]
        self._streams = StreamOrder.on(device)
        self._streams.adopt(*self._pages)
        # Allocated by the first step, so that a monitor that takes none does not pay for them.
        self._histories: list[Tensor] = []
        self._sites: list[SiteBuffers] = []
        self._next_row = 0

    def open(self, histogram: bool = True) -> SiteBuffers:
        refuse_while_capturing(self.device)
        binning = self._binning if histogram else None
        with self._streams.exclusive():
            if self._next_row == len(self._pages[-1]):
                page = zero_words(self.device, max(8, len(self._sites) // 2), site_state.WORDS)
                page[:, site_state.STEP :] = self._pages[0][0, site_state.STEP :]
                self._streams.adopt(page)
                self._pages.append(page)
                self._next_row = 0
            counters = zero_words(self.device, binning.n + 2) if binning else None
        words = self._pages[-1][self._next_row]
        state = State(words, counters, binning, self.real, part_of=self._streams)
        place = len(self._sites), len(self._pages) - 1, self._next_row
        self._sites.append(SiteBuffers(*place, state, accumulator(state)))
        self._next_row += 1
        return self._sites[-1]

    def open_channels(self, site: SiteBuffers, count: int) -> None:
        with self._streams.exclusive():
            channels = zero_words(self.device, count, moments.WORDS)
            self._streams.release(site.channels)
            self._streams.adopt(channels)
            site.channels = channels

    def add_many(
        self,
        batch: Batch,
        tensors: Sequence[Tensor],
        order: int,
        loss_scale: Tensor | None,
        histogram: bool,
    ) -> None:
        counters = batch.counters if histogram and batch.counters else None
        page, streams = self._pages[batch.page], self._streams
        accumulate_many(
            tensors, page, batch.rows, counters, self._binning, order, loss_scale, streams
        )

    def copy_counters(self, batch: Batch) -> Tensor | None:
        with self._streams.exclusive():
            return torch.stack(batch.counters) if batch.counters else None

    def take_back(self, batch: Batch, counters: Tensor | None) -> None:
        """Empty the running step of these sites, given what `copy_counters` gave before it."""
        rows = torch.tensor(batch.rows, device="cpu").to(self.device, non_blocking=True)
        page = self._pages[batch.page]
        with self._streams.exclusive():
            for words in (site_state.RUNNING, site_state.NAN_OR_POSINF, site_state.NEGINF):
                page[:, words].index_fill_(0, rows, 0)
            if counters is not None:
                for now, before in zip(batch.counters, counters, strict=True):
                    now.copy_(before)

    def set_step(self, step: int) -> None:
        with self._streams.exclusive():
            for page in self._pages:
                page[:, site_state.STEP].fill_(step)
                page[:, site_state.PAUSED].fill_(step % self._every)

    def end_step(self) -> None:
        for page in self._pages[len(self._histories) :]:
            refuse_while_capturing(self.device)
            with torch.inference_mode(False):
                shape = (len(page), self._history_length, site_state.ENTRY_WORDS)
                self._histories.append(page.new_empty(shape))
            self._streams.adopt(self._histories[-1])
        with self._streams.exclusive():
            if backends.is_native(self.device):
                native.end_step(self._pages, self._histories, self._every)
                return
            with merging:
                for page, history in zip(self._pages, self._histories, strict=True):
                    site_state.end_step_in_torch(page, history, self._every)

    def clear(self) -> None:
        """Forget everything but the step."""
        with self._streams.exclusive():
            for page in self._pages:
                page[:, : site_state.STEP].zero_()
            for each in self._sites:
                for words in (each.state.counters, each.channels):
                    if words is not None:
                        words.zero_()

    def total(self, site: SiteBuffers) -> State:
        """A copy of all that the site has seen, which stays on the device."""
        with self._streams.exclusive():
            words, counters = site.state.words.clone(), site.state.counters
            return replace(
                site.state,
                words=moments.merged_words(words[site_state.ENDED], words, self.real),
                counters=None if counters is None else counters.clone(),
                channels=None if site.channels is None else site.channels.clone(),
            )

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """The sites' buffers may be read inside, after all that any stream has written."""
        return self._streams.exclusive()

    def states(self) -> Tensor:
        """A copy of every site's state, by its index, on the device."""
        with self._streams.exclusive():
            return torch.cat(self._pages)[: len(self._sites)]

    def rings(self) -> list[Tensor]:
        """Each page's history as it lies in memory, by the sites' index. These are no copies."""
        counts = Counter(each.page for each in self._sites)
        return [ring[: counts[page]] for page, ring in enumerate(self._histories)]

    def history(self, sites: Sequence[SiteBuffers], written: Tensor) -> tuple[Tensor, Tensor]:
        """How many entries each site still has of those `written`, and these, oldest first."""
        length = self._history_length
        counts = written.clamp(max=length)
        entries, done = [written.new_empty(0, site_state.ENTRY_WORDS)], 0
        for page, run in itertools.groupby(sites, lambda each: each.page):
            rows = written.new_tensor([each.row for each in run])
            own = slice(done, done := done + len(rows))
            if length and page < len(self._histories):
                ages = torch.arange(int(counts[own].max()), device=self.device)
                site, age = (ages < counts[own, None]).nonzero().unbind(1)
                places = ((written[own] - counts[own])[site] + age) % length
                with self._streams.exclusive():
                    entries.append(self._histories[page][rows[site], places])
        return counts, entries[-1] if len(entries) == 2 else torch.cat(entries)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Integer tensors that nothing will write to, in one transfer per device."""
    hosts = list(tensors)
    for device in {each.device for each in tensors if not each.is_cpu}:
        places = [place for place, each in enumerate(tensors) if each.device == device]
        flat = torch.cat([tensors[place].flatten() for place in places]).cpu()
        pieces = flat.split([tensors[place].numel() for place in places])
        for place, piece in zip(places, pieces, strict=True):
            hosts[place] = piece.view(tensors[place].shape).to(tensors[place].dtype, copy=True)
    return hosts
