"""The one way in which devices, ranks, resumed runs and stored parts add up."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyhookext.hooks.sites import Site, Sites
from pyhookext.kernels import site_state
from pyhookext.record.record import Record, SiteInfo
from pyhookext.record.rows import SiteRows, integers


def merge(*records: Record) -> Record:
    """All that the records saw, in the model's order. They have the same bins.

    The settings are those of the first.
    """
    chosen = Sites.from_dicts(*(each.chosen.as_dict() for each in records))
    run = records[0].run._replace(steps=max(each.run.steps for each in records))
    # Ranks that decide alike note the same event.
    distinct = {repr(event): event for each in records for event in each.events}
    events = tuple(sorted(distinct.values(), key=lambda event: event.step))
    infos: dict[Site, SiteInfo] = {}
    for info in (info for record in records for info in record.sites):
        known = infos.setdefault(info.site, info)
        if not info.remarks <= known.remarks:
            infos[info.site] = known._replace(remarks=known.remarks | info.remarks)
    index = {site: place for place, site in enumerate(in_order(chosen, infos))}
    filled = [each for each in records if each.sites] or records[:1]
    if len(filled) == 1:
        return replace(
            filled[0].select(map(filled[0].index.__getitem__, index)),
            run=run,
            chosen=chosen,
            events=events,
        )

    targets = [integers([index[info.site] for info in each.sites]) for each in filled]
    target, count = torch.cat(targets), len(index)

    def merged(parts: list[SiteRows]) -> SiteRows:
        if len(some := [n for n, each in enumerate(parts) if len(each.keys)] or [0]) == 1:
            return parts[some[0]].placed(count, targets[some[0]])
        rows = SiteRows.joined(parts)
        return SiteRows.grouped(count, target[rows.sites], rows.keys, rows.values)

    totals = torch.cat([each.totals for each in filled])
    channels = merged([each.channels for each in filled])
    # Channels that miss some of a site's tensors are not shown.
    widths = torch.cat([each.channels.lengths for each in filled])
    uneven = target[widths != channels.lengths[target]].bincount(minlength=count) > 0
    return Record(
        run,
        chosen,
        tuple(infos[site] for site in index),
        SiteRows.grouped(count, target, torch.zeros_like(target), totals).values,
        _earliest(count, target, torch.cat([each.onsets for each in filled])),
        merged([each.history for each in filled]),
        merged([each.histograms for each in filled]),
        channels,
        events,
    ).without_channels(uneven)


def without_copies(by_rank: Sequence[Record]) -> list[Record]:
    """Each part of a tensor counts once, from the first rank that holds it."""
    first: dict[Any, int] = {}
    shards: dict[Any, set[tuple[int, ...]]] = {}
    for rank, record in enumerate(by_rank):
        for info in (each for each in record.sites if each.part is not None):
            first.setdefault((info.site, info.part), rank)
            if info.part and info.part[0] < 0:
                shards.setdefault((info.site, info.part[0]), set()).add(info.part)
    # A plain shard does not say which channels it has.
    split = {site for (site, _), parts in shards.items() if len(parts) > 1}
    kept = []
    for rank, record in enumerate(by_rank):
        infos = enumerate(record.sites)
        own = record.select(n for n, x in infos if first.get((x.site, x.part), rank) == rank)
        kept.append(own.without_channels(integers([x in split for x in own.index]).bool()))
    return kept


def in_order(chosen: Sites, sites: Collection[Site]) -> list[Site]:
    """By `at` and then as in the model. Those that were not chosen come last."""
    return [*chosen.ordered_sites(sites), *sorted(x for x in sites if x[1] not in chosen.ats)]


def _earliest(count: int, target: Tensor, onsets: Tensor) -> Tensor:
    """Of several onsets in the same step, the counts add up."""
    never = torch.iinfo(torch.int64).max

    def least(word: int, among: Tensor) -> Tensor:
        values = onsets[..., word].where(among, never)
        places = target[:, None].expand_as(values)
        return values.new_full((count, 2), never).scatter_reduce_(0, places, values, "amin")

    happened = onsets[..., site_state.ORDER] != 0
    steps = least(site_state.ONSET_STEP, happened)
    first = happened & (onsets[..., site_state.ONSET_STEP] == steps[target])
    merged = onsets.new_zeros(count, *onsets.shape[1:])
    merged.index_add_(0, target, onsets * first[..., None])
    merged[..., site_state.ORDER] = least(site_state.ORDER, first)
    merged[..., site_state.ONSET_STEP] = steps
    return merged * (steps != never)[..., None]
