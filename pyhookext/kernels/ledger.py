"""One monitor's accounts on one device: allocated in pages, stepped and read all at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyhookext.kernels import backends, moments, native, site_state
from pyhookext.kernels.accumulate import Accumulator, accumulator
from pyhookext.kernels.accumulate_in_torch import merging
from pyhookext.kernels.binning import Binning
from pyhookext.kernels.state import State, zero_words
from pyhookext.kernels.statement import Statement, onsets_of
from pyhookext.kernels.streams import StreamOrder, refuse_while_capturing


@dataclass(eq=False)
class Account:
    """One site's memory. It never moves, because a CUDA graph may hold its address."""

    page: int
    row: int
    state: State
    add: Accumulator
    channels: Tensor | None = None


class Ledger:
    def __init__(
        self, device: torch.device, binning: Binning | None, every: int, history: int, rows: int
    ) -> None:
        """`rows` is the number of accounts expected, and `history` the entries for each."""
        self.device, self._real = device, moments.real_dtype(device)
        self._binning, self._every, self._history_length = binning, every, history
        self._pages = [zero_words(device, rows, site_state.WORDS)]
        self._streams = StreamOrder.on(device)
        self._streams.adopt(*self._pages)
        # Allocated by the first step, so that a monitor that takes none does not pay for them.
        self._histories: list[Tensor] = []
        self._accounts: list[Account] = []
        self._next_row = 0

    def open(self) -> Account:
        refuse_while_capturing(self.device)
        with self._streams.exclusive():
            if self._next_row == len(self._pages[-1]):
                page = zero_words(self.device, max(8, len(self._accounts) // 2), site_state.WORDS)
                page[:, site_state.STEP :] = self._pages[0][0, site_state.STEP :]
                self._streams.adopt(page)
                self._pages.append(page)
                self._next_row = 0
            counters = zero_words(self.device, self._binning.n + 2) if self._binning else None
        words = self._pages[-1][self._next_row]
        state = State(words, counters, self._binning, self._real, part_of=self._streams)
        self._accounts.append(
            Account(len(self._pages) - 1, self._next_row, state, accumulator(state))
        )
        self._next_row += 1
        return self._accounts[-1]

    def open_channels(self, owner: Account, count: int) -> None:
        with self._streams.exclusive():
            channels = zero_words(self.device, count, moments.WORDS)
            self._streams.release(owner.channels)
            self._streams.adopt(channels)
            owner.channels = channels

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
            for each in self._accounts:
                for words in (each.state.counters, each.channels):
                    if words is not None:
                        words.zero_()

    def total(self, source: Account) -> State:
        """A copy of all that the account has seen, which stays on the device."""
        with self._streams.exclusive():
            words, counters = source.state.words.clone(), source.state.counters
            return replace(
                source.state,
                words=moments.merged_words(words[site_state.ENDED], words, self._real),
                counters=None if counters is None else counters.clone(),
                channels=None if source.channels is None else source.channels.clone(),
            )

    def fetch_words(self, accounts: Sequence[Account]) -> list[list[int]]:
        """Each account's own words, in one small transfer."""
        rows = [page.tolist() for page in self._to_host(self._pages)]
        return [rows[each.page][each.row] for each in accounts]

    def fetch(self, accounts: Sequence[Account], running_step: bool = False) -> list[Statement]:
        """The accounts' statements, in one transfer.

        With `running_step`, they have that step's moments and onsets, and no history or channels.
        """
        parts = [self._parts(each, running_step) for each in accounts]
        present = [part for each in parts for part in each if part is not None]
        pieces = iter(self._to_host(present))
        hosts = [[x if x is None else next(pieces) for x in each] for each in parts]

        words = torch.stack([each[0] for each in hosts])  # type: ignore[misc]
        totals = moments.as_float64(words[:, site_state.RUNNING], self._real)
        if not running_step:
            ended = moments.as_float64(words[:, site_state.ENDED], self._real)
            totals = moments.merged_words(ended, totals)
        statements = []
        for (_, counters, channels, history), own, total in zip(
            hosts, words.tolist(), totals, strict=True
        ):
            widened = None if channels is None else moments.as_float64(channels, self._real)
            state = State(total.clone(), counters, self._binning, torch.float64, widened)
            entries = self._oldest_first(history, own[site_state.ENTRIES])
            statements.append(Statement(state, entries, onsets_of(own, running_step)))
        return statements

    def _to_host(self, parts: list[Tensor]) -> list[Tensor]:
        """Each copy has memory of its own, so that keeping or pickling one does not take all."""
        with self._streams.exclusive():
            if self.device.type == "cpu":
                return [part.clone() for part in parts]
            flat = torch.cat([part.flatten() for part in parts])
        pieces = flat.cpu().split([part.numel() for part in parts])
        return [piece.view(part.shape).clone() for piece, part in zip(pieces, parts, strict=True)]

    def _parts(self, source: Account, running_step: bool) -> list[Tensor | None]:
        if running_step:
            return [source.state.words, source.state.counters, None, None]
        stepped = source.page < len(self._histories)
        history = self._histories[source.page][source.row] if stepped else None
        return [source.state.words, source.state.counters, source.channels, history]

    def _oldest_first(self, ring: Tensor | None, written: int) -> Tensor:
        if ring is None or not written:
            return zero_words(torch.device("cpu"), 0, site_state.ENTRY_WORDS)
        entries = ring[:written].roll(-written, 0)
        return torch.cat([entries[:, :1], moments.as_float64(entries[:, 1:], self._real)], 1)
