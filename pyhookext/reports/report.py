"""The frozen copy of a monitor."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor

from pyhookext.hooks.observer import Readings, SiteMapping
from pyhookext.hooks.sites import Site, Sites
from pyhookext.reports import page, saving, table
from pyhookext.reports.contents import PERIOD, Contents
from pyhookext.reports.findings import find
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.nonfinite import NonFinite
from pyhookext.reports.snapshot import Snapshot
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

    def __init__(self, contents: Contents) -> None:
        self._stats = contents.stats

    def names(self, at: str) -> Iterable[str]:
        return [name for name, each in self._stats if each == at]

    def has(self, site: Site) -> bool:
        return site in self._stats

    def read(self, site: Site) -> Stats:
        return self._stats[site]


class Report(StatsMapping):
    """Reads like the monitor that made it, prints as a table, and shows as a page in a notebook."""

    def __init__(self, sites: Sites, snapshot: Snapshot) -> None:
        self._snapshot, self._contents = snapshot, Contents(sites, snapshot)
        super().__init__(sites, _Frozen(self._contents))

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """What deserves a look, the gravest first. Each prints as a sentence."""
        return find(self._contents)

    def history(self, name: str, at: str | None = None) -> dict[str, Tensor]:
        """As `Monitor.history`."""
        return self._snapshot.records[self.at(at or self._at)._site_with_data(name)].history()

    def first_nonfinite(self) -> NonFinite | None:
        """As `Monitor.first_nonfinite`."""
        return self._contents.first_nonfinite

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.html`, `.json` or `.csv` file. A save that fails leaves the old file whole."""
        saving.save(self._contents, self.findings, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, (self._sites, self._snapshot)

    def __str__(self) -> str:
        return table.render(self._contents, self.findings)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.framed(self._contents, self.findings)
