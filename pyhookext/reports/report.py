"""The frozen copy of a monitor."""

from collections.abc import Iterable

from pyhookext.hooks.observer import Readings, SiteMapping
from pyhookext.hooks.sites import Site, Sites
from pyhookext.reports import table
from pyhookext.statistics.stats import Stats


class _Frozen(Readings[Stats]):
    period = "before this report"

    def __init__(self, stats: dict[Site, Stats]) -> None:
        self._stats = stats

    def names(self, at: str) -> Iterable[str]:
        return [name for name, each in self._stats if each == at]

    def has(self, site: Site) -> bool:
        return site in self._stats

    def read(self, site: Site) -> Stats:
        return self._stats[site]


class Report(SiteMapping[Stats]):
    """Reads like the monitor that made it, and prints as a table."""

    def __init__(self, sites: Sites, stats: dict[Site, Stats]) -> None:
        super().__init__(sites, _Frozen(stats))

    def __str__(self) -> str:
        return table.render({at: self.at(at) for at in self._sites.ats}, self._sites.kinds)

    __repr__ = __str__
