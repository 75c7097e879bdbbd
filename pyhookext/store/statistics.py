"""How a shard holds the statistics of a stream, and how those of several shards are merged."""

import functools
import operator
from collections.abc import Iterable

import torch
from torch import Tensor

from pyhookext.kernels.binning import LogBins
from pyhookext.kernels.state import State
from pyhookext.statistics.stats import Stats

FIELDS = ("moments", "histogram", "channels")


def encode(state: State) -> dict[str, Tensor]:
    state = state.to_host()
    assert state.counters is not None
    occupied = state.counters.nonzero().flatten()
    histogram = torch.stack([occupied, state.counters[occupied]])
    channels = {} if state.channels is None else {"channels": state.channels}
    return {"moments": state.words, "histogram": histogram, **channels}


def merge(shards: Iterable[list[Tensor]]) -> Stats:
    return Stats(functools.reduce(operator.add, map(_decode, shards)))


def _decode(fields: list[Tensor]) -> State:
    words, (occupied, counts), *channels = fields
    counters = counts.new_zeros(LogBins.n + 2).index_add_(0, occupied, counts)
    return State(words, counters, LogBins(), channels=next(iter(channels), None))
