"""Brings a recorder's tables to the host as a record, with what a resumed run carried over."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyhookext.hooks.sites import Site, Sites
from pyhookext.kernels import moments, site_state
from pyhookext.kernels.site_table import SiteTable, to_host
from pyhookext.kernels.state import State
from pyhookext.monitor.recorder import RecordedSite, Recorder
from pyhookext.record.merge import in_order, merge
from pyhookext.record.record import SITES_AT_ONCE, Record, RunInfo
from pyhookext.record.rows import SiteRows, integers
from pyhookext.reports.report import StatsReadings
from pyhookext.statistics.stats import Stats


class Reader(StatsReadings):
    period = "since the start or reset()"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # It stays on the host, so a state loads whatever the devices are.
        self.carried: Record | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self._recorder,)

    def names(self, at: str) -> Iterable[str]:
        sites = [*(self.carried.index if self.carried else ()), *(x.site for x in self._seen())]
        return {name for name, each in sites if each == at}

    def has(self, site: Site) -> bool:
        return bool(self.carried and site in self.carried.index) or bool(self._seen([site]))

    def read(self, site: Site) -> Stats:
        """Unlike a record, it stays on the device until a figure is read."""
        states = [_fitting(x, x.table.total(x.buffers)) for x in self._seen([site])]
        if self.carried and site in self.carried.index:
            states.append(self.carried.state(self.carried.index[site]))
        return Stats(functools.reduce(operator.add, states))

    def record(self, sites: Iterable[Site] | None = None) -> Record:
        """Of the given sites or of all, in one transfer per device."""
        sites = None if sites is None else list(sites)
        return self.with_carried(self.live(sites), sites)

    def with_carried(self, live: Record, sites: list[Site] | None = None) -> Record:
        if (carried := self.carried) is not None:
            wanted = carried.index.keys() if sites is None else carried.index.keys() & set(sites)
            live = merge(live, carried.select(sorted(carried.index[site] for site in wanted)))
        most, lengths = self._recorder.settings.history, live.history.lengths
        if (lengths > most).any():
            return replace(live, history=live.history.select(integers(range(len(lengths))), most))
        return live

    def live(self, sites: list[Site] | None = None) -> Record:
        """What this process has seen."""
        recorder = self._recorder
        blank, tables = self.blank(whole=sites is None), dict(recorder.tables)
        groups = _by_table(recorder.find(sites), recorder.sites)
        fetched = _fetch(blank, groups)
        training, without_gradients = (
            merge(
                blank,
                *(fetched[x] for (_, kind), x in tables.items() if kind is own and x in fetched),
            )
            for own in (True, False)
        )
        training = replace(training, events=tuple(recorder.events))
        if not without_gradients.sites:
            return training
        return merge(training, apart_from(training, without_gradients, recorder.settings.history))

    def blank(self, whole: bool = True) -> Record:
        """A record of nothing. Unless it is `whole`, it does not list what was chosen."""
        recorder, chosen = self._recorder, self._recorder.sites
        binning, _, every, _, histogram_every = recorder.settings
        run = RunInfo(binning, recorder.step, every, histogram_every, recorder.scaler is not None)
        return Record.blank(
            run, Sites.from_dicts(chosen.as_dict() if whole else {"ats": chosen.ats})
        )

    def moments_only(self, states: dict[SiteTable, Tensor], running_step: bool = False) -> Record:
        """From the tables' `states()`, on the host. With `running_step`, of that step alone."""
        blank = self.blank(whole=False)
        parts = [
            _of_states(blank, table, sites, states[table][_indices(sites)], running_step)
            for table, sites in _by_table(self._recorder.find(), blank.chosen).items()
        ]
        return merge(blank, *parts)

    def states(self) -> dict[SiteTable, Tensor]:
        tables = list(self._recorder.tables.values())
        return dict(zip(tables, to_host([each.states() for each in tables]), strict=True))

    def _seen(self, sites: Iterable[Site] | None = None) -> list[RecordedSite]:
        """Asks the device only about sites that a reset has left in doubt."""
        recorded = self._recorder.find(sites)
        if doubtful := [each for each in recorded if not each.seen]:
            held = {table: _holds_any(each).tolist() for table, each in self.states().items()}
            for each in doubtful:
                each.seen |= held[each.table][each.buffers.index]
        return [each for each in recorded if each.seen]


class StepReader:
    """The figures of the running step alone. Read it once in every recorded step."""

    def __init__(self, recorder: Recorder, reader: Reader) -> None:
        self._recorder, self._reader = recorder, reader
        # The device keeps one histogram per site, for the whole run.
        self._sent: dict[SiteTable, Record] = {}

    def reset(self) -> None:
        self._sent = {}

    def read(self) -> Record:
        recorder, blank = self._recorder, self._reader.blank(whole=False)
        groups = _by_table(recorder.find(), recorder.sites)
        fetched = _fetch(blank, groups, running_step=True)
        parts: dict[bool, list[Record]] = {True: [], False: []}
        for (_, training), table in list(recorder.tables.items()):
            if now := fetched.get(table):
                ran = moments.count_of(now.moments).nonzero()[:, 0].tolist()
                parts[training].append(since(self._sent.get(table), now).select(ran))
        self._sent = fetched
        trained = {site for each in parts[True] for site in each.index}
        rest = [
            x.select(n for site, n in x.index.items() if site not in trained) for x in parts[False]
        ]
        record = merge(blank, *parts[True], *rest)
        sites = recorder.sites.ordered_sites(record.index)
        return record.select(record.index[site] for site in sites)


def since(earlier: Record | None, record: Record) -> Record:
    """`record` with only the counts that its histograms have gained."""
    if earlier is None:
        return record
    shared = [site for site in earlier.index if site in record.index]
    old = earlier.histograms.select(integers([earlier.index[site] for site in shared]))
    sites = integers([record.index[site] for site in shared])[old.sites]
    new = record.histograms
    gained = SiteRows.grouped(
        len(record.sites),
        torch.cat([new.sites, sites]),
        torch.cat([new.keys, old.keys]),
        torch.cat([new.values, -old.values]),
    )
    return replace(record, histograms=gained.where(gained.values > 0))


def _fetch(
    blank: Record, groups: dict[SiteTable, list[RecordedSite]], running_step: bool = False
) -> dict[SiteTable, Record]:
    """With `running_step`: that step's moments and onsets, and no history or channels."""
    on_devices = {table: _columns(table, sites, running_step) for table, sites in groups.items()}
    hosts = iter(to_host([column for columns in on_devices.values() for column in columns]))
    records = {}
    for table, sites in groups.items():
        states, lengths, entries, *rest = (next(hosts) for _ in on_devices[table])
        history = SiteRows(lengths, entries[:, 0], moments.as_float64(entries[:, 1:], table.real))
        blocks = iter(moments.as_float64(each, table.real) for each in rest[3:])
        channels = [next(blocks) if has_channels(x) and not running_step else None for x in sites]
        record = replace(
            _of_states(blank, table, sites, states, running_step),
            history=history,
            histograms=SiteRows(*rest[:3]),
            channels=SiteRows.numbered(channels),
        )
        held = _holds_any(states).tolist()
        records[table] = record.select(n for n, each in enumerate(sites) if each.seen or held[n])
    return records


def _columns(table: SiteTable, sites: Sequence[RecordedSite], running_step: bool) -> list[Tensor]:
    """Copies on the device: the states, the history, the occupied bins, and any channels."""
    buffers = [each.buffers for each in sites]
    with table.reading():
        states = table.states()[_indices(sites)]
        history = table.history(buffers, states[:, site_state.ENTRIES] * (not running_step))
        bins = SiteRows.joined(list(_occupied([each.state.counters for each in buffers], states)))
        channels = [x.buffers.channels for x in sites if has_channels(x) and not running_step]
        copies = [each.clone() for each in channels if each is not None]
    return [states, *history, bins.lengths, bins.keys, bins.values, *copies]


def _occupied(counters: list[Tensor | None], beside: Tensor) -> Iterator[SiteRows]:
    size = next((len(each) for each in counters if each is not None), 1)
    empty = beside.new_zeros(size)
    # One buffer for all, because fresh memory costs more than the copy.
    buffer = beside.new_empty(min(len(counters), SITES_AT_ONCE, 1 + 2**21 // size), size)
    for start in range(0, len(counters), len(buffer)):
        some = [empty if each is None else each for each in counters[start : start + len(buffer)]]
        yield SiteRows.occupied(torch.stack(some, out=buffer[: len(some)]))


def _of_states(
    blank: Record, table: SiteTable, sites: list[RecordedSite], states: Tensor, running_step: bool
) -> Record:
    totals = moments.as_float64(states[:, site_state.RUNNING], table.real).contiguous()
    if not running_step:
        ended = moments.as_float64(states[:, site_state.ENDED], table.real)
        totals = moments.merged_words(ended, totals)
    onsets = (site_state.running_onsets if running_step else site_state.onsets)(states)
    # The replays of a CUDA graph end steps that only the device has counted.
    run = blank.run._replace(steps=max(blank.run.steps, int(states[:, site_state.STEP].max())))
    record = Record.blank(run, blank.chosen, (each.info for each in sites))
    return replace(record, totals=totals, onsets=onsets)


def apart_from(training: Record, other: Record, history: int = -1) -> Record:
    """`other` without the history of the steps in which the same site was trained.

    `history` is the most steps that `training` can hold, if there is such a limit.
    """
    places = integers([training.index.get(site, -1) for site in other.index])[other.history.sites]
    steps, trained = other.history.keys, training.history
    if not len(trained.keys):
        return other
    stride = training.run.steps + 1
    shared = torch.isin(places * stride + steps, trained.sites * stride + trained.keys)
    # A full history has dropped its earlier steps.
    oldest = trained.padded(trained.keys, 0)[:, 0] * (trained.lengths == history)
    dropped = (places >= 0) & (steps < oldest[places])
    return replace(other, history=other.history.where(~(shared | dropped)))


def _by_table(recorded: list[RecordedSite], chosen: Sites) -> dict[SiteTable, list[RecordedSite]]:
    """In the order of a merged record, so that a lone table's columns need no second copy."""
    places = {site: n for n, site in enumerate(in_order(chosen, {x.site for x in recorded}))}
    groups: dict[SiteTable, list[RecordedSite]] = {}
    for each in sorted(recorded, key=lambda each: places[each.site]):
        groups.setdefault(each.table, []).append(each)
    return groups


def _indices(sites: Sequence[RecordedSite]) -> list[int]:
    return [each.buffers.index for each in sites]


def has_channels(recorded: RecordedSite) -> bool:
    """Channels that miss some of the site's tensors are not shown."""
    return recorded.buffers.channels is not None and "no_channels" not in recorded.remarks


def _fitting(recorded: RecordedSite, state: State) -> State:
    return state if has_channels(recorded) else replace(state, channels=None)


def _holds_any(states: Tensor) -> Tensor:
    parts = (
        states[:, each][:, : moments.COUNTS] for each in (site_state.RUNNING, site_state.ENDED)
    )
    return torch.cat(list(parts), 1).any(1)
