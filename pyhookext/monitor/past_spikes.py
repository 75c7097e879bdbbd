"""Keeps a spike as an event before its step leaves the history."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from pyhookext.kernels import moments, site_state
from pyhookext.kernels.site_table import SiteTable
from pyhookext.kernels.streams import is_capturing
from pyhookext.monitor.reader import Reader
from pyhookext.monitor.recorder import Recorder
from pyhookext.monitor.transfers import Transfers
from pyhookext.record.record import Record, SiteInfo
from pyhookext.record.rows import SiteRows, places_before
from pyhookext.reports.findings import spikes

# A shorter history cannot hold a spike together with the steps on both sides of it.
_SHORTEST_HISTORY = 20
_OVERLAP = 100
_MOST_EVENTS = 32


class PastSpikes:
    def __init__(self, recorder: Recorder, reader: Reader) -> None:
        self._recorder, self._reader = recorder, reader
        self._transfers = Transfers()
        self._unread = 0

    def reset(self) -> None:
        self._transfers.drop()
        self._unread = 0

    def finish(self) -> None:
        self._transfers.finish()

    def before_step_ends(self) -> None:
        recorder, length = self._recorder, self._recorder.settings.history
        if recorder.paused:
            return
        self._unread += 1
        self._transfers.poll()
        if self._unread < length or length < _SHORTEST_HISTORY:
            return
        tables = [x for (_, training), x in recorder.tables.items() if training and x.rings()]
        if not tables or any(is_capturing(each.device) for each in tables):
            return
        self._unread = min(_OVERLAP, length // 2 + spikes.FALLS_WITHIN // 2)
        parts = [[table.states(), *table.rings()] for table in tables]
        layout = [
            (table, len(part), [x.info for x in recorder.find() if x.table is table])
            for table, part in zip(tables, parts, strict=True)
        ]
        tensors = [each for part in parts for each in part]
        self._transfers.send(tensors, functools.partial(self._read, layout))

    def _read(
        self, layout: list[tuple[SiteTable, int, list[SiteInfo]]], tensors: list[Tensor]
    ) -> None:
        infos, totals, histories, rest = [], [], [], iter(tensors)
        for table, count, sites in layout:
            states, *rings = (next(rest) for _ in range(count))
            pages = states[: sum(map(len, rings))].split([len(each) for each in rings])
            for ring, page in zip(rings, pages, strict=True):
                histories.append(_unrolled(ring, page[:, site_state.ENTRIES], table.real))
                totals.append(moments.as_float64(page[:, site_state.ENDED], table.real))
            infos += sites[: sum(map(len, rings))]
        # Unlike a merge, this sorts nothing, which would take longer than the search.
        blank = self._reader.blank()
        record = Record.blank(blank.run, blank.chosen, infos)
        peaks = spikes.peaks(
            replace(record, totals=torch.cat(totals), history=SiteRows.joined(histories))
        )

        events, every = self._recorder.events, blank.run.every
        known = [each.step for each in events if each.topic == spikes.TOPIC]
        # Nothing tells yet whether the latest steps fall back. The next reading has them again.
        settled = blank.run.steps - spikes.FALLS_WITHIN * every
        for episode in spikes.episodes(blank, peaks):
            step = episode[0].step
            if max(known, default=-1) < step < settled and len(known) < _MOST_EVENTS:
                known.append(step)
                events.append(spikes.peak_event(episode))


def _unrolled(ring: Tensor, written: Tensor, real: torch.dtype) -> SiteRows:
    length = ring.size(1)
    counts = written.clamp(max=length)
    sites = torch.repeat_interleave(counts)
    places = sites * length + places_before(written, counts) % length
    entries = ring.flatten(0, 1).index_select(0, places)
    return SiteRows(counts, entries[:, 0], moments.as_float64(entries[:, 1:], real))
