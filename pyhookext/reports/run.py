"""The report of a run on disk."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from pyhookext.hooks.sites import Site
from pyhookext.log.reading import Log
from pyhookext.record.record import Record
from pyhookext.record.rows import ALL_STEPS, SiteRows
from pyhookext.reports.findings import find, spikes
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.findings.presence import PERIOD
from pyhookext.reports.report import Report, StatsMapping, StatsReadings
from pyhookext.statistics.stats import Stats


class _Logged(StatsReadings):
    period = PERIOD

    def __init__(self, log: Log) -> None:
        self._log = log

    def names(self, at: str) -> Iterable[str]:
        return [each.name for each in self._log.totals.sites if each.at == at]

    def has(self, site: Site) -> bool:
        return site in self._log.totals.index

    def read(self, site: Site) -> Stats:
        return self._log.with_histograms.stats(self._log.totals.index[site])


class Run(Report):
    """A `Report` that reads from a log what it is asked for."""

    def __init__(self, log: Log) -> None:
        self._log, self._findings = log, None
        StatsMapping.__init__(self, log.totals.chosen, _Logged(log))

    @property
    def _record(self) -> Record:  # type: ignore[override]
        return self._log.record

    @property
    def _totals(self) -> Record:
        return self._log.totals

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Of a thinned history, spikes need the peaks, which would bias every other rule."""
        if self._findings is None and self._log.is_long:
            record = self._record
            found = map(spikes.peak_event, spikes.episodes(record, spikes.peaks(record)))
            self._findings = find(replace(self._log.sample(), events=(*record.events, *found)))
        return super().findings

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._log,)

    def _history(self, sites: Sequence[Site], steps: range = ALL_STEPS) -> SiteRows:
        source = self._log.history if self._log.is_long else super()._history
        return source(sites, steps)
