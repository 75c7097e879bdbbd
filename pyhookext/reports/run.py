"""The report of a run on disk."""

from collections.abc import Iterable, Sequence
from typing import Any

from pyhookext.hooks.sites import Site
from pyhookext.log.reading import Log
from pyhookext.record.nonfinite import NonFinite, first_nonfinite
from pyhookext.record.record import Record
from pyhookext.record.rows import SiteRows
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

    def first_nonfinite(self) -> NonFinite | None:
        return first_nonfinite(self._log.totals)

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._log,)

    def _history(self, sites: Sequence[Site]) -> SiteRows:
        return self._log.history(sites) if self._log.is_long else super()._history(sites)
