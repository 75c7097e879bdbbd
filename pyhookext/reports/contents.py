"""A snapshot as the findings and the writers read it: one row per site, in the model's order."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor

from pyhookext.hooks.sites import Site, Sites
from pyhookext.kernels.binning import LogBins
from pyhookext.reports.nonfinite import NonFinite, first_nonfinite
from pyhookext.reports.snapshot import SiteRecord, Snapshot
from pyhookext.statistics.distribution import Distribution
from pyhookext.statistics.figures import Channels
from pyhookext.statistics.stats import Stats

FIGURES = tuple(field.name for field in fields(Channels))
GRADIENT_ATS = ("grad_output", "grad_input", "param_grad")
PERIOD = "before this report"


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    at: str
    # Empty for a tap, a parameter, and a layer's further tensors.
    layer_type: str
    record: SiteRecord
    stats: Stats

    @property
    def finite(self) -> int:
        return finite_count(self.stats)

    @property
    def remarks(self) -> list[str]:
        return sorted(self.record.remarks)

    @property
    def dtype(self) -> torch.dtype | None:
        dtype = vars(torch).get(self.record.dtype)
        return dtype if isinstance(dtype, torch.dtype) else None

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @cached_property
    def history(self) -> dict[str, Tensor]:
        return self.record.history()

    @cached_property
    def channels(self) -> Channels | None:
        return self.stats.channels

    @cached_property
    def distribution(self) -> Distribution | None:
        """Only of the default bins. The user's own may be too coarse to estimate a share from."""
        fine = isinstance(self.record.statement.state.binning, LogBins)
        return distribution_of(self.stats) if fine else None


class Contents:
    """Works each part out when it is first read, so that making a report costs little."""

    def __init__(self, sites: Sites, snapshot: Snapshot) -> None:
        self.sites, self.snapshot = sites, snapshot
        self.stats = {site: Stats(x.statement.state) for site, x in snapshot.records.items()}

    @cached_property
    def rows(self) -> dict[Site, Row]:
        kinds, records = self.sites.kinds, self.snapshot.records
        return {
            site: Row(*site, kinds.get(site[0], ""), records[site], self.stats[site])
            for site in self.sites.ordered_sites(records)
        }

    @cached_property
    def first_nonfinite(self) -> NonFinite | None:
        records = self.snapshot.records
        return first_nonfinite({site: each.statement.onsets for site, each in records.items()})

    def at(self, *ats: str) -> Iterator[Row]:
        return (row for row in self.rows.values() if row.at in ats)


def finite_count(stats: Stats) -> int:
    return stats.count - stats.nan - stats.posinf - stats.neginf


def nonfinite_counts(figures: dict[str, Tensor]) -> Tensor:
    return figures["nan"] + figures["posinf"] + figures["neginf"]


def distribution_of(stats: Stats) -> Distribution | None:
    return stats._distribution if finite_count(stats) and stats.histogram is not None else None


def label(name: str) -> str:
    return name or "(model)"
