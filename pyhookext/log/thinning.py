"""Cuts a long history to a bounded number of its real steps, among them those that stand out."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.record.rows import SiteRows
from pyhookext.statistics.figures import figure

# A stretch's peak is kept if it is this many times the stretch's first step.
_STANDS_OUT = 1.5


def thinned(chunks: Iterable[SiteRows], sites: int, width: int, whole_from: int) -> SiteRows:
    """Of each stretch of `width` steps, each site keeps its first, its peaks and a non-finite one.

    The steps from `whole_from` all stay. `chunks` come in the order of their steps.
    """
    done, pending = [], SiteRows.none(sites, moments.WORDS)
    for chunk in (each for each in chunks if len(each.keys)):
        # The last stretch may go on in the next chunk, where it has to be judged as one.
        rows = SiteRows.summed([pending, _notable(chunk, width, whole_from, 0)])
        unfinished = rows.keys >= int(chunk.keys.max()) // width * width
        done.append(_notable(rows.where(~unfinished), width, whole_from, _STANDS_OUT))
        pending = _notable(rows.where(unfinished), width, whole_from, 0)
    return SiteRows.summed([*done, _notable(pending, width, whole_from, _STANDS_OUT)])


def _notable(rows: SiteRows, width: int, whole_from: int, factor: float) -> SiteRows:
    stretches, each = rows.keys // width, moments.unpack(rows.values)
    first = torch.ones_like(stretches, dtype=torch.bool)
    first[1:] = (stretches[1:] != stretches[:-1]) | (rows.sites.diff() != 0)
    starts, groups = first.nonzero()[:, 0], first.cumsum(0) - 1
    kept = first | (rows.keys >= whole_from)
    # A mask puts -inf into every step, which must not hide the first NaN.
    faults = (each.nan + each.posinf > 0) * 2.0 + (each.neginf > 0)
    sizes = (figure(each, name).nan_to_num(0) for name in ("rms", "absmax"))
    for values, least in (*((x, factor) for x in sizes), (faults, 1)):
        peaks = _first_largest(values, groups, starts)
        kept[peaks[values[peaks] > least * values[starts]]] = True
    return rows.where(kept)


def _first_largest(values: Tensor, groups: Tensor, starts: Tensor) -> Tensor:
    largest = values[starts].scatter_reduce_(0, groups, values, "amax")
    places = (values == largest[groups]).nonzero()[:, 0]
    return starts.scatter_reduce(0, groups[places], places, "amin", include_self=False)
