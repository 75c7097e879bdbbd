"""Brings a recorder's accounts to the host, and adds what a resumed run carried over."""

import functools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from pyhookext.hooks.sites import Site
from pyhookext.kernels import moments, site_state
from pyhookext.kernels.ledger import Ledger
from pyhookext.kernels.state import State
from pyhookext.kernels.statement import Onsets, onsets_of
from pyhookext.monitor.recorder import Cell, Recorder
from pyhookext.reports import snapshot
from pyhookext.reports.nonfinite import NonFinite, first_nonfinite
from pyhookext.reports.report import StatsReadings
from pyhookext.reports.snapshot import Records, SiteRecord
from pyhookext.statistics.stats import Stats


class Reader(StatsReadings):
    period = "since the start or reset()"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # It stays on the host, so a state loads whatever the devices are.
        self.carried: Records = {}
        self._counters_sent: dict[Cell, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self._recorder,)

    def reset(self) -> None:
        self._recorder.reset()
        self.carried, self._counters_sent = {}, {}

    def names(self, at: str) -> Iterable[str]:
        sites = [*self.carried, *(cell.site for cell in self._seen(self._recorder.cells))]
        return {name for name, each in sites if each == at}

    def has(self, site: Site) -> bool:
        return site in self.carried or bool(self._seen([site]))

    def read(self, site: Site) -> Stats:
        states = [_fitting(x, x.ledger.total(x.account)) for x in self._seen([site])]
        if site in self.carried:
            states.append(self.carried[site].statement.state)
        return Stats(functools.reduce(operator.add, states))

    def records(self, sites: Iterable[Site] | None = None) -> Records:
        """Of the given sites or of all, in one transfer per device."""
        wanted = {*self.carried, *self._recorder.cells} if sites is None else set(sites)
        parts = [{site: each for site, each in self.carried.items() if site in wanted}]
        for ledger, cells in _by_ledger(self._recorder.cells_of(wanted)):
            parts.append({})
            for cell, each in zip(cells, ledger.fetch([x.account for x in cells]), strict=True):
                if cell.seen or _holds_any(each.state.words.tolist()):
                    statement = replace(each, state=_fitting(cell, each.state))
                    remarks = frozenset(cell.remarks)
                    parts[-1][cell.site] = SiteRecord(statement, cell.dtype, remarks, cell.shard)
        return {site: self._trimmed(each) for site, each in snapshot.merged(*parts).items()}

    def running_step(self) -> dict[Site, Stats]:
        """The statistics of this step alone. Call it once in every recorded step."""
        states: dict[Site, State] = {}
        for ledger, cells in _by_ledger(self._recorder.cells_of(self._recorder.cells)):
            statements = ledger.fetch([cell.account for cell in cells], running_step=True)
            for cell, statement in zip(cells, statements, strict=True):
                state = statement.state
                if state.counters is not None:
                    # The device keeps one histogram per site, for the whole run.
                    earlier = self._counters_sent.get(cell, 0)
                    self._counters_sent[cell] = state.counters
                    state = replace(state, counters=state.counters - earlier)
                if _holds_any(state.words.tolist()):
                    states[cell.site] = states[cell.site] + state if cell.site in states else state
        return {site: Stats(states[site]) for site in self._recorder.sites.ordered_sites(states)}

    def first_nonfinite(self, running_step_only: bool = False) -> NonFinite | None:
        ever = {site: each.statement.onsets for site, each in self.carried.items()}
        running: dict[Site, Onsets] = {}
        for cell, words in _words(self._recorder.cells_of(self._recorder.cells)):
            for onsets, only in ((ever, False), (running, True)):
                onsets[cell.site] = onsets_of(words, only).earliest(onsets.get(cell.site, Onsets()))
        return first_nonfinite(running if running_step_only else ever, ever)

    def _seen(self, sites: Iterable[Site]) -> list[Cell]:
        """Asks the device only about cells that a reset has left in doubt."""
        cells = self._recorder.cells_of(sites)
        for cell, words in _words([cell for cell in cells if not cell.seen]):
            cell.seen |= _holds_any(words[site_state.RUNNING]) or _holds_any(
                words[site_state.ENDED]
            )
        return [cell for cell in cells if cell.seen]

    def _trimmed(self, record: SiteRecord) -> SiteRecord:
        history = record.statement.history
        kept = history[max(len(history) - self._recorder.settings.history, 0) :]
        return replace(record, statement=replace(record.statement, history=kept))


def _fitting(cell: Cell, state: State) -> State:
    """Channels that miss some of the site's tensors are not shown."""
    return replace(state, channels=None) if "no_channels" in cell.remarks else state


def _holds_any(words: list[int]) -> bool:
    return any(words[: moments.COUNTS])


def _by_ledger(cells: list[Cell]) -> Iterable[tuple[Ledger, list[Cell]]]:
    groups: dict[Ledger, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(cell.ledger, []).append(cell)
    return groups.items()


def _words(cells: list[Cell]) -> Iterator[tuple[Cell, list[int]]]:
    for ledger, group in _by_ledger(cells):
        yield from zip(group, ledger.fetch_words([cell.account for cell in group]), strict=True)
