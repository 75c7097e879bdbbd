"""The frozen copy of a monitor."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from pyhookext.hooks.observer import Readings, SiteMapping
from pyhookext.hooks.sites import Site
from pyhookext.record.incident import Incident, incidents_of
from pyhookext.record.nonfinite import NonFinite, first_nonfinite
from pyhookext.record.record import Record, steps_as_figures
from pyhookext.record.rows import ALL_STEPS, SiteRows, integers
from pyhookext.reports import frames, page, saving, table
from pyhookext.reports.findings import find
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.findings.presence import PERIOD
from pyhookext.statistics.stats import Stats


class StatsReadings(Readings):
    def read(self, site: Site) -> Stats:
        raise NotImplementedError


class StatsMapping(SiteMapping[Stats]):
    """From name to `Stats`."""

    _readings: StatsReadings

    def at(self, at: str) -> "StatsMapping":
        """The mapping for another of the observed `at`."""
        return StatsMapping(self._sites, self._readings, at)

    def __getitem__(self, name: str) -> Stats:
        return self._readings.read(self._site_with_data(name))


class _Frozen(StatsReadings):
    period = PERIOD

    def __init__(self, record: Record) -> None:
        self._record = record

    def names(self, at: str) -> Iterable[str]:
        return [each.name for each in self._record.sites if each.at == at]

    def has(self, site: Site) -> bool:
        return site in self._record.index

    def read(self, site: Site) -> Stats:
        return self._record.stats(self._record.index[site])


class Report(StatsMapping):
    """Reads like the monitor that made it, prints as a table, and shows as a page in a notebook."""

    def __init__(self, record: Record, findings: tuple[Finding, ...] | None = None) -> None:
        """`findings` are those of a saved report, which stay as they were."""
        self._record, self._findings = record, findings
        super().__init__(record.chosen, _Frozen(record))

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What deserves a look, the gravest first. Each prints as a sentence."""
        if self._findings is None:
            self._findings = find(self._record)
        return self._findings

    @property
    def incidents(self) -> tuple[Incident, ...]:
        """As `Monitor.incidents`, without their batches."""
        return incidents_of(self._totals)

    def history(self, name: str, at: str | None = None) -> dict[str, Tensor]:
        """As `Monitor.history`."""
        site = self.at(at or self._at)._site_with_data(name)
        return steps_as_figures(*self._history([site]).of(0))

    def to_pandas(
        self, names: str | Iterable[str] | None = None, at: str | Iterable[str] | None = None
    ) -> Any:
        """The history as a `DataFrame`, with a row per step, name and `at`. None means all."""
        pandas = frames.import_pandas()
        ats = self._sites.ats if at is None else [at] if isinstance(at, str) else at
        mappings = {each: self.at(each) for each in ats}
        sites = [(name, each) for each, mapping in mappings.items() for name in mapping]
        if names is not None:
            wanted = dict.fromkeys([names] if isinstance(names, str) else names)
            sites = [site for site in sites if site[0] in wanted]
            if missing := [name for name in wanted if name not in dict(sites)]:
                raise next(iter(mappings.values()), self)._no_data(missing[0])
        return frames.long_table(pandas, sites, self._history(sites))

    def first_nonfinite(self) -> NonFinite | None:
        """As `Monitor.first_nonfinite`."""
        return first_nonfinite(self._totals)

    def table(self) -> str:
        """The printed report with a row for every site, however deep the model is."""
        return table.render(self._record, self.findings, fold=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.html`, `.json` or `.csv` file. A save that fails leaves the old file whole."""
        saving.save(self._record, self.findings, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, (self._record, self._findings)

    def __str__(self) -> str:
        return table.render(self._record, self.findings)

    __repr__ = __str__

    @property
    def _totals(self) -> Record:
        """For what needs no history or histogram, which a log would have to read."""
        return self._record

    def _history(self, sites: Sequence[Site], steps: range = ALL_STEPS) -> SiteRows:
        places = integers([self._record.index[site] for site in sites])
        return self._record.history.select(places).among(steps)

    def _repr_html_(self) -> str:
        return page.framed(self._record, self.findings)
