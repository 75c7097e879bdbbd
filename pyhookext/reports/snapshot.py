"""Everything that a monitor knows, on the host. Devices, ranks and resumed runs all add up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from pyhookext.hooks.sites import Site
from pyhookext.kernels.moments import unpack
from pyhookext.kernels.statement import Statement
from pyhookext.statistics.figures import figures

# What a reader must know about a site's figures. Saved states hold the keys.
REMARKS = {
    "unmasked": "counted whole: the mask does not fit its leading dimensions",
    "no_channels": "no figures per channel: it lacks that dimension, or its size there varies",
}


@dataclass(frozen=True, eq=False)
class SiteRecord:
    statement: Statement
    # Of the first tensor seen, such as "float32".
    dtype: str
    remarks: frozenset[str] = frozenset()
    # Which part of a sharded parameter this is.
    shard: tuple[int, ...] = ()

    def __add__(self, other: "SiteRecord") -> "SiteRecord":
        statement, remarks = self.statement + other.statement, self.remarks | other.remarks
        had_channels = any(x.statement.state.channels is not None for x in (self, other))
        if had_channels and statement.state.channels is None:
            remarks |= {"no_channels"}
        return SiteRecord(statement, self.dtype, remarks, self.shard)

    def history(self) -> dict[str, Tensor]:
        """The step, and each count and float of `Stats`, with one entry per recorded step."""
        entries = self.statement.history
        return {"step": entries[:, 0].clone(), **figures(unpack(entries[:, 1:], torch.float64))}


Records: TypeAlias = dict[Site, SiteRecord]


def merged(*parts: Mapping[Site, SiteRecord]) -> Records:
    records: Records = {}
    for part in parts:
        for site, record in part.items():
            records[site] = records[site] + record if site in records else record
    return records


@dataclass(frozen=True, eq=False)
class Snapshot:
    records: Records = field(default_factory=dict)
    # How many steps have ended, and how often one is recorded.
    steps: int = 0
    every: int = 1
    # Whether a GradScaler's scale was taken out of the gradients.
    scaled: bool = False
    ranks: int = 1
