"""How distributions move over a logged run."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from pyhookext.record.record import Record, Window
from pyhookext.record.rows import SiteRows, integers
from pyhookext.statistics.distribution import Distributions

# The median, and a normal distribution's one, two and three deviations to each side.
QUANTILES = (0.001, 0.025, 0.16, 0.5, 0.84, 0.975, 0.999)


def joined_windows(record: Record, most: int) -> list[Sequence[Window]]:
    """Runs of neighbouring windows. There are none unless two can be compared."""
    windows = record.windows
    if min(len(windows), most) < 2 or record.run.binning is None:
        return []
    size = math.ceil(len(windows) / most)
    return [windows[start : start + size] for start in range(0, len(windows), size)]


def quantiles(record: Record, places: list[int], windows: Sequence[Window]) -> Tensor:
    """[place, quantile] of these windows together. NaN for a site that they did not see."""
    parts = [each.histograms.select(integers(places)) for each in windows]
    rows = SiteRows.joined(parts)
    rows = SiteRows.grouped(len(places), rows.sites % len(places), rows.keys, rows.values)
    infos = [record.sites[place] for place in places]
    blank = Record.blank(record.run, record.chosen, infos)
    seen = replace(blank, totals=record.totals[places], histograms=rows)
    return seen.estimate(range(len(places)), _quantiles)


def _quantiles(values: Distributions) -> Tensor:
    """The exact extremes are those of the whole run, so the outermost bins stand in for them."""
    occupied, zero = values.counts > 0, values.zeros > 0
    low = values.lows.where(occupied, math.inf).amin(1, keepdim=True)
    high = values.highs.where(occupied, -math.inf).amax(1, keepdim=True)
    low, high = low.clamp(max=0).where(zero, low), high.clamp(min=0).where(zero, high)
    return replace(values, min=low, max=high).quantile(low.new_tensor(QUANTILES))
