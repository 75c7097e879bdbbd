"""The frozen copy of a monitor."""

from collections.abc import Iterable

from torch import Tensor

from pyhookext.hooks.observer import Readings, SiteMapping
from pyhookext.hooks.sites import Site, Sites
from pyhookext.reports import table
from pyhookext.reports.nonfinite import NonFinite, first_nonfinite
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
    period = "before this report"

    def __init__(self, snapshot: Snapshot) -> None:
        self._stats = {site: Stats(each.statement.state) for site, each in snapshot.records.items()}

    def names(self, at: str) -> Iterable[str]:
        return [name for name, each in self._stats if each == at]

    def has(self, site: Site) -> bool:
        return site in self._stats

    def read(self, site: Site) -> Stats:
        return self._stats[site]


class Report(StatsMapping):
    """Reads like the monitor that made it, and prints as a table."""

    def __init__(self, sites: Sites, snapshot: Snapshot) -> None:
        super().__init__(sites, _Frozen(snapshot))
        self._snapshot = snapshot

    def history(self, name: str, at: str | None = None) -> dict[str, Tensor]:
        """As `Monitor.history`."""
        return self._snapshot.records[self.at(at or self._at)._site_with_data(name)].history()

    def first_nonfinite(self) -> NonFinite | None:
        """As `Monitor.first_nonfinite`."""
        records = self._snapshot.records
        return first_nonfinite({site: each.statement.onsets for site, each in records.items()})

    def __str__(self) -> str:
        return table.render({at: self.at(at) for at in self._sites.ats}, self._sites.kinds)

    __repr__ = __str__
