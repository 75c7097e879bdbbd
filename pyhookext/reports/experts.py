"""How a mixture of experts shares out its tokens."""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.hooks.sites import LAYER_ATS
from pyhookext.kernels.binning import LogBins, edges
from pyhookext.record.record import Record
from pyhookext.record.rows import SiteRows

# The list of experts, one's number, and the layer inside that.
_IN_EXPERT = re.compile(r"(.*experts?)[._]([0-9]{1,5})((?:\..*)?)", re.IGNORECASE | re.DOTALL)
_ROUTER = re.compile("Router|Gate|Gating")
_INDICES = ("int64", "int32")
_MOST_EXPERTS = 4096


class Load(NamedTuple):
    name: str
    # Each expert's share over the whole run.
    shares: Tensor
    # For experts that are modules, the site that counts each one's tokens: None if it never ran.
    places: list[int | None]
    # Otherwise the site that holds the chosen experts' numbers.
    router: int | None = None


def loads(record: Record) -> list[Load]:
    return [*_of_modules(record), *_of_routers(record)]


def _of_modules(record: Record) -> list[Load]:
    """The same layer in each of `experts.0`, `experts.1`, ... sees as many values per token."""
    groups: dict[str, dict[str, dict[int, str]]] = {}
    for name in record.chosen.kinds:
        if "xpert" in name and (match := _IN_EXPERT.fullmatch(name)):
            groups.setdefault(match[1], {}).setdefault(match[3], {})[int(match[2])] = name
    found = []
    for group, layers in groups.items():
        # Unless every expert was chosen, the shares would be of an unknown whole.
        whole = [x for x in layers.values() if len(x) > 1 and sorted(x) == list(range(len(x)))]
        candidates = (
            [record.index.get((names[number], at)) for number in range(len(names))]
            for names in sorted(whole, key=len, reverse=True)
            for at in LAYER_ATS
        )
        if places := next((x for x in candidates if any(n is not None for n in x)), None):
            counts = record.figures["count"]
            seen = counts.new_tensor([0 if n is None else int(counts[n]) for n in places]).double()
            found += [Load(group, seen / seen.sum(), places)] if seen.any() else []
    return found


def _of_routers(record: Record) -> list[Load]:
    """Transformers keeps all experts in one module. Its routers return the experts' numbers."""
    chosen = record.chosen
    routers = {name for name, kind in chosen.kinds.items() if _ROUTER.search(kind)}
    outputs: dict[str, list[int]] = {}
    for place in record.at("output") if routers and record.run.binning == LogBins() else ():
        if (layer := chosen.layer_of(record.sites[place].name)) in routers:
            outputs.setdefault(layer, []).append(place)
    found = []
    for layer, places in outputs.items():
        indices = [place for place in places if record.sites[place].dtype in _INDICES]
        sizes = [int(record.figures["count"][place]) for place in places if place not in indices]
        if len(indices) == 1 and sizes and (count := _expert_count(record, indices[0], sizes)):
            shares = routed_shares(record.histograms, indices[0], count)
            found.append(Load(layer, shares, [], indices[0]))
    return found


def _expert_count(record: Record, place: int, sizes: list[int]) -> int:
    """`sizes` are those of the router's other outputs: a weight per choice, and maybe logits."""
    choices, low, high = (record.figures[x][place].item() for x in ("count", "min", "max"))
    binned = record.histograms.lengths[place] > 0
    if choices not in sizes or not (0 <= low <= high < _MOST_EXPERTS and binned):
        return 0
    # There are this many experts for each that a token gets, which shows idle ones at the end.
    multiple = max(sizes) // math.gcd(max(sizes), int(choices))
    return min(math.ceil((high + 1) / multiple) * multiple, _MOST_EXPERTS)


def routed_shares(histograms: SiteRows, router: int, experts: int) -> Tensor:
    """From the histogram of the experts' numbers. From 64 on, neighbours share a bin."""
    counters, counts = histograms.of(router)
    numbers = torch.arange(experts, dtype=torch.float64, device="cpu")
    bins = torch.searchsorted(edges(LogBins()), numbers, right=True)
    held = (counts * (counters == bins[:, None])).sum(1) / (bins == bins[:, None]).sum(1).double()
    return held / counts.sum()
