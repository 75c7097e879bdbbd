"""Copies of a recorder's tables that travel to the host with no sync, and become records there."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.kernels import moments, site_state
from pyhookext.kernels.site_table import SiteTable
from pyhookext.monitor.reader import has_channels
from pyhookext.monitor.recorder import RecordedSite
from pyhookext.monitor.transfers import arrival, on_its_way
from pyhookext.record.record import SITES_AT_ONCE, Record, SiteInfo
from pyhookext.record.rows import SiteRows, integers


class StepCopy(NamedTuple):
    """A table's states at the end of a step."""

    table: SiteTable
    states: Tensor
    # Becomes true once the copy is there. None for one that is there from the start.
    arrival: Tensor | None


class TableCopy(NamedTuple):
    """What a table holds beside its history. Each part has an entry per site, by its index."""

    step: StepCopy
    # The sites that have a histogram, and theirs in blocks.
    binned: list[int]
    counters: list[Tensor]
    channels: list[Tensor | None]


def copy_step(table: SiteTable) -> StepCopy:
    states = table.states()
    if states.is_cpu:
        return StepCopy(table, states, None)
    return StepCopy(table, on_its_way(states), arrival(table.device))


def copy_table(table: SiteTable, sites: Sequence[RecordedSite]) -> TableCopy:
    dense = {n: c for n, x in enumerate(sites) if (c := x.buffers.state.counters) is not None}
    rows = list(dense.values())
    with table.reading():
        blocks = (rows[n : n + SITES_AT_ONCE] for n in range(0, len(rows), SITES_AT_ONCE))
        counters = [on_its_way(torch.stack(each)) for each in blocks]
        held = (each.buffers.channels if has_channels(each) else None for each in sites)
        channels = [None if each is None else on_its_way(each.clone()) for each in held]
    return TableCopy(copy_step(table), list(dense), counters, channels)


def has_arrived(copy: StepCopy) -> bool:
    return copy.arrival is None or bool(copy.arrival)


def steps_as_records(
    blank: Record, infos: Sequence[SiteInfo], copies: Iterable[StepCopy]
) -> list[Record]:
    """For the steps of one table, which may have gained sites between them."""
    records = []
    for count, run in itertools.groupby(copies, lambda each: each.states.size(0)):
        some = list(run)
        states = torch.stack([each.states for each in some], 1)[: len(infos)]
        words = moments.as_float64(states[..., site_state.RUNNING], some[0].table.real)
        ran = moments.count_of(moments.unpack(words)) > 0
        steps = states[..., site_state.STEP]
        history = SiteRows(ran.sum(1), steps[ran], words[ran])
        # The device keeps the first onset of the whole run, which counts in its own step alone.
        onsets = site_state.onsets(states[:, -1])
        onsets *= onsets[..., site_state.ONSET_STEP, None] >= steps[:, :1, None]
        record = Record.blank(blank.run, blank.chosen, infos[:count])
        records.append(replace(record, totals=history.totals(), onsets=onsets, history=history))
    return records


def gained_counts(
    blank: Record, infos: Sequence[SiteInfo], now: TableCopy, earlier: TableCopy | None
) -> Record:
    """What the histograms have gained since an `earlier` copy, if any."""
    record, parts = Record.blank(blank.run, blank.chosen, infos[: len(now.channels)]), []
    for counters, before in itertools.zip_longest(
        now.counters, earlier.counters if earlier else ()
    ):
        if before is not None:
            counters = counters.clone()  # noqa: PLW2901
            counters[: len(before)] -= before
        parts.append(SiteRows.occupied(counters))
    if not parts:
        return record
    histograms = SiteRows.joined(parts).placed(len(record.sites), integers(now.binned))
    return replace(record, histograms=histograms)


def channels_as_record(blank: Record, infos: Sequence[SiteInfo], copy: TableCopy) -> Record:
    real = copy.step.table.real
    blocks = [None if each is None else moments.as_float64(each, real) for each in copy.channels]
    record = Record.blank(blank.run, blank.chosen, infos[: len(blocks)])
    return replace(record, channels=SiteRows.numbered(blocks))
