"""Everything that is known about some steps of a run: on the host, in columns, and unchanging."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext.hooks.sites import Site, Sites
from pyhookext.kernels import moments, site_state
from pyhookext.kernels.binning import Binning
from pyhookext.kernels.state import State
from pyhookext.record.rows import SiteRows, integers
from pyhookext.statistics.distribution import Distributions
from pyhookext.statistics.figures import Channels, figures
from pyhookext.statistics.stats import Stats

# What the model itself takes and returns. A record has these beside the sites that were chosen.
MODEL_INPUT, MODEL_OUTPUT = "model_input", "model_output"
# Also such a site: a parameter group's rate in each step, under the group's number.
LEARNING_RATE = "learning_rate"
# And what a repeated block returns, under the block's name.
BLOCK_OUTPUT = "block_output"
# What a reader must know about a site's figures. Stored records hold the keys.
REMARKS = {
    "unmasked": "counted whole: the mask does not fit its leading dimensions",
    "no_channels": "no figures per channel: it lacks that dimension, or its size there varies",
    "gone": "the model changed and lost this name, so the figures end there",
    "scalar": "the model returned it as a single number, such as a loss",
    "ranks_unsure": "ranks may hold copies of it or parts of it, and the figures add up all",
}
# Bounds the temporaries of work on histograms, however many sites there are.
SITES_AT_ONCE = 128


class SiteInfo(NamedTuple):
    name: str
    at: str
    # Of the first tensor seen, such as "float32".
    dtype: str = ""
    remarks: frozenset[str] = frozenset()
    # Ranks with the same `part` hold the same values. None where each has values of its own.
    part: tuple[int, ...] | None = None

    @property
    def site(self) -> Site:
        return self.name, self.at


class RunInfo(NamedTuple):
    binning: Binning | None
    # How many steps have ended, how often one is recorded, and how often such a one is binned.
    steps: int = 0
    every: int = 1
    histogram_every: int = 1
    # Whether a GradScaler's scale was taken out of the gradients.
    scaled: bool = False
    ranks: int = 1


class RunEvent(NamedTuple):
    step: int
    # Says who reads `details`, which hold only what strict JSON can.
    topic: str
    details: dict[str, Any]


class Window(NamedTuple):
    """The histograms of the steps from `first` to `last`, both included."""

    first: int
    last: int
    histograms: SiteRows


@dataclass(frozen=True, eq=False)
class Record:
    """Each column has an entry for each of `sites`, in that order."""

    run: RunInfo
    # What was asked for, and why some of it has no data.
    chosen: Sites
    sites: tuple[SiteInfo, ...]
    # [site, words of moments], with the step that has not ended.
    totals: Tensor
    # [site, kind, onset], as kernels/site_state.py has them: NaN or +inf, and then -inf.
    onsets: Tensor
    # Moments by step, counts by the histogram's counter, and moments by channel.
    history: SiteRows
    histograms: SiteRows
    channels: SiteRows
    # What was worked out while the run went on, such as incidents, oldest first.
    events: tuple[RunEvent, ...] = ()
    # How the histograms moved, oldest first. Only a log has them, and no merge or codec keeps them.
    windows: tuple[Window, ...] = ()

    @classmethod
    def blank(cls, run: RunInfo, chosen: Sites, sites: Iterable[SiteInfo] = ()) -> "Record":
        """With nothing seen at `sites`."""
        count = len(sites := tuple(sites))
        totals = torch.zeros(count, moments.WORDS, dtype=torch.int64, device="cpu")
        onsets = totals.new_zeros(count, 2, site_state.ONSET_WORDS)
        rows = SiteRows.none(count, moments.WORDS)
        return cls(run, chosen, sites, totals, onsets, rows, SiteRows.none(count), rows)

    @classmethod
    def of_states(cls, states: Mapping[Site, State]) -> "Record":
        """For one or more states with the same bins, which have no steps."""
        hosts = [each.to_host() for each in states.values()]
        counters = [each.counters for each in hosts if each.counters is not None]
        chosen = Sites.from_dicts({"ats": [at for _, at in states]})
        record = cls.blank(RunInfo(hosts[0].binning), chosen, (SiteInfo(*x) for x in states))
        return replace(
            record,
            totals=torch.stack([each.words for each in hosts]),
            histograms=SiteRows.occupied(torch.stack(counters)) if counters else record.histograms,
            channels=SiteRows.numbered([each.channels for each in hosts]),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def index(self) -> dict[Site, int]:
        return {each.site: place for place, each in enumerate(self.sites)}

    @cached_property
    def moments(self) -> moments.Moments:
        return moments.unpack(self.totals)

    @cached_property
    def figures(self) -> dict[str, Tensor]:
        """Each count and float of `Stats`."""
        return figures(self.moments)

    def at(self, *ats: str) -> list[int]:
        return [place for place, each in enumerate(self.sites) if each.at in ats]

    def layer_type(self, place: int) -> str:
        """Empty for a tap, a parameter, and a layer's further tensors."""
        name, at = self.sites[place].site
        return self.chosen.kinds.get(name, "") if at in self.chosen.ats else ""

    def select(self, places: Iterable[int]) -> "Record":
        if (places := list(places)) == list(range(len(self.sites))):
            return self
        at = integers(places)
        return replace(
            self,
            sites=tuple(self.sites[place] for place in places),
            totals=self.totals[at],
            onsets=self.onsets[at],
            history=self.history.select(at),
            histograms=self.histograms.select(at),
            channels=self.channels.select(at),
            windows=tuple(x._replace(histograms=x.histograms.select(at)) for x in self.windows),
        )

    def without_channels(self, lost: Tensor) -> "Record":
        """The sites where `lost` is true get a remark in place of their channels."""
        lost = lost & (self.channels.lengths > 0)
        sites = [
            info._replace(remarks=info.remarks | {"no_channels"}) if gone else info
            for info, gone in zip(self.sites, lost.tolist(), strict=True)
        ]
        channels = self.channels.where(~lost[self.channels.sites])
        return replace(self, sites=tuple(sites), channels=channels)

    def stats(self, place: int) -> Stats:
        return Stats(self.state(place))

    def state(self, place: int) -> State:
        binning, counters = self.run.binning, None
        if binning:
            keys, counts = self.histograms.of(place)
            counters = counts.new_zeros(binning.n + 2).index_add_(0, keys, counts)
        words, channels = self.totals[place].clone(), self.channels.of(place)[1].clone()
        return State(words, counters, binning, channels=channels if len(channels) else None)

    def steps_of(self, place: int) -> dict[str, Tensor]:
        return steps_as_figures(*self.history.of(place))

    def channels_of(self, place: int) -> Channels | None:
        words = self.channels.of(place)[1]
        return Channels(**figures(moments.unpack(words))) if len(words) else None

    def estimate(
        self, places: Iterable[int], function: Callable[[Distributions], Tensor]
    ) -> Tensor:
        """The rows that `function` gives for the histograms of the sites at `places`."""
        binning, results = self.run.binning, []
        assert binning is not None
        for some in integers(list(places)).split(SITES_AT_ONCE):
            rows = self.histograms.select(some)
            counters, counts = rows.padded(rows.keys, binning.n + 1), rows.padded(rows.values, 0)
            totals = moments.unpack(self.totals[some])
            results.append(function(Distributions.of(binning, counters, counts, totals)))
        return torch.cat(results)


def steps_as_figures(steps: Tensor, words: Tensor) -> dict[str, Tensor]:
    """The step, and each count and float of `Stats`, with one entry per recorded step."""
    return {"step": steps.clone(), **figures(moments.unpack(words))}
