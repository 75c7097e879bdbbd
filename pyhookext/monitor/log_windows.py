"""The background half of `log=`: gathers copied steps into windows, and writes them."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pyhookext.hooks.sites import Site, Sites
from pyhookext.kernels import site_state
from pyhookext.kernels.site_table import SiteTable
from pyhookext.log.attempt import Attempt
from pyhookext.log.segment import Span
from pyhookext.monitor import table_copies
from pyhookext.monitor.ranks import with_tensor_parallel_parts
from pyhookext.monitor.reader import apart_from
from pyhookext.monitor.table_copies import StepCopy, TableCopy, has_arrived
from pyhookext.record.merge import merge
from pyhookext.record.record import Record, SiteInfo
from pyhookext.record.rows import integers


@dataclass
class Delivery:
    """What the training thread hands over at once."""

    attempt: Attempt
    # The settings, what was chosen, and the events since the last delivery.
    head: Record
    # Each table's sites by their index, and the tables that hold passes with gradients.
    sites: dict[SiteTable, list[SiteInfo]]
    training: set[SiteTable]
    steps: list[StepCopy]
    # The step after those, and the first of the ranks that split the model's layers among them.
    next_step: int
    leader: int | None
    # With these, the window is written. They are empty if the device could not be asked.
    tables: list[TableCopy] | None = None
    carried: Record | None = None
    ends_window: bool = False
    # Whether the tables are about to be cleared or left, with a step that will never end.
    is_last: bool = False


class Windows:
    def __init__(self) -> None:
        self._attempt: Attempt | None = None
        self._first = 0
        # The open window's steps and events, and its histograms as far as they are known.
        self._parts: list[Record] = []
        self._histograms: list[Record] = []
        # The device keeps one histogram per site, so a window's is a difference.
        self._at_first: dict[SiteTable, TableCopy] = {}
        self._tensor_parallel: dict[Site, SiteInfo] = {}

    def take(self, delivery: Delivery) -> None:
        if delivery.attempt is not self._attempt:
            self._attempt, self._first = delivery.attempt, delivery.attempt.start
        copies = [*delivery.steps, *(each.step for each in delivery.tables or ())]
        if not _wait_for(copies, seconds=1):
            # If the device hangs, the steps that led up to it are the ones to have.
            arrived = [each for each in delivery.steps if has_arrived(each)]
            late = [each for each in delivery.steps if not any(each is x for x in arrived)]
            self._parts += _records(delivery, arrived)
            self._write(replace(delivery, tables=[], ends_window=False, is_last=False))
            _wait_for(copies, seconds=float("inf"))
            delivery = replace(delivery, steps=late)
        self._parts += [replace(_bare(delivery), events=delivery.head.events)]
        self._parts += _records(delivery, delivery.steps)
        if delivery.tables is not None:
            self._write(delivery)

    def _write(self, delivery: Delivery) -> None:
        bare, sites, tables = _bare(delivery), delivery.sites, delivery.tables or []
        if tables:
            self._histograms = [
                table_copies.gained_counts(bare, sites[table], x, self._at_first.get(table))
                for x in tables
                for table in [x.step.table]
            ]
        # As in a monitor's report, the step that has not ended counts in all but the history.
        unended = [] if delivery.ends_window and not delivery.is_last else tables
        running = {x.step.table: _running(delivery, x.step) for x in unended}
        self._parts = [merge(bare, *self._parts)]
        head = replace(delivery.head, events=())
        record = merge(head, *self._parts, *self._histograms, *running.values())
        trains = any(x.sites for table, x in running.items() if table in delivery.training)
        span = Span(
            delivery.attempt.start, self._first, max(delivery.next_step - 1 + trains, self._first)
        )
        delivery.attempt.write(self._marked(record, delivery.leader), span, delivery.ends_window)
        if any(each is not None for table in tables for each in table.channels):
            channels = _channels(delivery, tables)
            delivery.attempt.write_channels(self._marked(channels, delivery.leader), span)
        if delivery.ends_window:
            self._first, self._parts, self._histograms = delivery.next_step, [], []
            self._at_first |= {each.step.table: each for each in tables}
        if delivery.is_last:
            self._at_first = {}

    def _marked(self, record: Record, leader: int | None) -> Record:
        """Ranks are compared by each site's first step, the only part that they all cut alike."""
        if leader is None:
            return record
        history, known = record.history, self._tensor_parallel
        places = history.lengths.nonzero()[:, 0]
        firsts = history.values[(history.ends - history.lengths)[places]]
        compared = replace(record.select(places.tolist()), totals=firsts)
        for info in with_tensor_parallel_parts(compared, leader).sites:
            known.setdefault(info.site, info)
        marks = ((x, known.get(x.site, x)) for x in record.sites)
        sites = (x._replace(part=y.part, remarks=x.remarks | y.remarks) for x, y in marks)
        return replace(record, sites=tuple(sites))


def _wait_for(copies: Sequence[StepCopy], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    for each in copies:
        while not has_arrived(each):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
    return True


def _bare(delivery: Delivery) -> Record:
    """It does not list what was chosen, which each merge would go through."""
    return Record.blank(delivery.head.run, Sites.from_dicts({"ats": delivery.head.chosen.ats}))


def _records(delivery: Delivery, steps: Sequence[StepCopy]) -> list[Record]:
    bare = _bare(delivery)

    def of_tables(tables: Iterable[SiteTable]) -> Record:
        parts = []
        for table in tables:
            own = (each for each in steps if each.table is table)
            parts += table_copies.steps_as_records(bare, delivery.sites[table], own)
        return parts[0] if len(parts) == 1 else merge(bare, *parts)

    training = of_tables(x for x in delivery.sites if x in delivery.training)
    others = of_tables(x for x in delivery.sites if x not in delivery.training)
    return [training, apart_from(training, others)] if others.sites else [training]


def _running(delivery: Delivery, copy: StepCopy) -> Record:
    bare = _bare(delivery)
    # A copy that was made just before the step ended shows what has been delivered already.
    if (copy.states[:, site_state.STEP] < delivery.next_step).all():
        return bare
    (record,) = table_copies.steps_as_records(bare, delivery.sites[copy.table], [copy])
    places = record.history.sites
    record = record.select(places.tolist())
    return replace(record, history=record.history.select(integers(range(len(places))), 0))


def _channels(delivery: Delivery, tables: Sequence[TableCopy]) -> Record:
    bare, sites = _bare(delivery), delivery.sites
    parts = [table_copies.channels_as_record(bare, sites[x.step.table], x) for x in tables]
    if (carried := delivery.carried) is not None:
        blank = Record.blank(bare.run, bare.chosen, carried.sites)
        parts.append(replace(blank, channels=carried.channels))
    return merge(bare, *parts)
