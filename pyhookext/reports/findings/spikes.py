"""Steps in which a site stands far above its recent level, and then falls back."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pyhookext.record.record import MODEL_INPUT, MODEL_OUTPUT, Record, RunEvent
from pyhookext.reports.findings.columns import GRADIENT_ATS, Steps, in_execution_order, is_float
from pyhookext.reports.findings.finding import Finding, found

# Of the events in which a monitor keeps a spike that is about to leave its history.
TOPIC = "spike"
# In recorded steps. The level leaves out the latest few, in which a spike may be building up.
_RECENT, _LAG, FALLS_WITHIN = 32, 2, 8
# docs/findings.md has the measurements behind these. Gradients and losses have far longer tails.
_RATIO, _FEWEST_STEPS = 4, 4
_NOISY_RATIO, _NOISY_FEWEST_STEPS = 10, 16
_PAST_HIGHEST, _DEVIATIONS = 2, 6
_FEWEST_VALUES = 16
_SITES_AT_ONCE = 1024


class Peak(NamedTuple):
    """Stored records hold the fields in this order."""

    step: int
    name: str
    at: str
    ratio: float


def spikes(record: Record) -> Iterator[Finding]:
    """One finding for each run of steps. The first leads, and then the highest."""
    kept = [Peak(x.step, *y) for x in record.events if x.topic == TOPIC for y in x.details["peaks"]]
    listed = [_finding(each) for each in episodes(record, [*kept, *peaks(record)])]
    steps = [each.step for each in listed if each.step is not None]
    for event in (each for each in record.events if each.topic == "incident"):
        near = any(0 <= event.step - step <= FALLS_WITHIN for step in steps)
        if event.details.get("kind") == "spike" and not near:
            steps.append(event.step)
            listed.append(_of_incident(event))
    listed.sort(key=lambda each: each.step or 0)
    yield from listed[:1]
    yield from sorted(listed[1:], key=lambda each: -each.figure)


def episodes(record: Record, every: list[Peak]) -> list[list[Peak]]:
    """Peaks that lie close together in time, each site once. The cause comes first in each."""
    runs: list[dict[tuple[str, str], Peak]] = []
    latest = -math.inf
    for peak in sorted(every, key=lambda each: each.step):
        if peak.step - latest > max(FALLS_WITHIN, record.run.every):
            runs.append({})
        runs[-1].setdefault((peak.name, peak.at), peak)
        latest = peak.step
    ordered = ([run[site] for site in in_execution_order(record, run)] for run in runs)
    return [sorted(each, key=lambda peak: peak.step) for each in ordered]


def peaks(record: Record) -> list[Peak]:
    forward = [at for at in ("input", "output") if at in record.chosen.ats]
    backward = [at for at in GRADIENT_ATS if at in record.chosen.ats]
    result = []
    for ats in ((MODEL_INPUT, *forward, MODEL_OUTPUT), backward):
        places = [place for place in record.at(*ats) if is_float(record, place)]
        for start in range(0, len(places), _SITES_AT_ONCE):
            result += _peaks(record, places[start : start + _SITES_AT_ONCE], ats is backward)
    return result


def peak_event(episode: list[Peak]) -> RunEvent:
    return RunEvent(episode[0].step, TOPIC, {"peaks": [list(each[1:]) for each in episode]})


def _peaks(record: Record, places: list[int], backward: bool) -> list[Peak]:
    """A gradient goes by its L1 norm, which under a mean loss a smaller batch does not raise."""
    steps = Steps(record, places)
    if steps.numbers.size(1) <= _FEWEST_STEPS + _LAG:
        return []
    values = steps["l1" if backward else "rms"].log().nan_to_num(-math.inf, -math.inf, -math.inf)
    earlier = functional.pad(values, (_RECENT + _LAG, FALLS_WITHIN), value=-math.inf)
    width = values.size(1)
    if backward:
        highest = earlier.cummax(1).values[:, _RECENT - 1 :]
    else:
        highest = functional.max_pool1d(earlier, _RECENT, 1)
    highest = highest[:, :width]
    rows, columns = (
        ((values >= highest + math.log(_PAST_HIGHEST)) & highest.isfinite()).nonzero().unbind(1)
    )
    if not len(rows):
        return []

    def around(start: int, count: int) -> Tensor:
        some = earlier[rows[:, None], columns[:, None] + torch.arange(count, device="cpu") + start]
        return some.where(some.isfinite(), math.nan)

    recent, later = around(0, _RECENT), around(_RECENT + _LAG + 1, FALLS_WITHIN)
    level = recent.nanmedian(1).values
    deviation = (recent - level[:, None]).square().nanmean(1).sqrt()
    height = values[rows, columns] - level
    count, low, high = (steps[each][rows, columns] for each in ("count", "min", "max"))
    scalar = torch.tensor(
        ["scalar" in record.sites[place].remarks for place in places], device="cpu"
    )[rows]
    noisy = scalar | backward
    is_peak = (
        (height >= torch.where(noisy, math.log(_NOISY_RATIO), math.log(_RATIO)))
        & (height >= _DEVIATIONS * deviation)
        & (recent.isfinite().sum(1) >= torch.where(noisy, _NOISY_FEWEST_STEPS, _FEWEST_STEPS))
        & (
            (later <= (level + height / 2)[:, None]).any(1)
            | (columns + FALLS_WITHIN >= steps.lengths[rows])
        )
        & (scalar | (count >= _FEWEST_VALUES))
        # An additive mask, which comes with the first padded batch.
        & (backward | (low > -1e4) | (low > -100 * high.abs()))
    )
    rows, columns, ratios = rows[is_peak], columns[is_peak], height[is_peak].clamp(max=700).exp()
    found_at = zip(
        rows.tolist(), steps.numbers[rows, columns].tolist(), ratios.tolist(), strict=True
    )
    return [Peak(step, *record.sites[places[row]].site, ratio) for row, step, ratio in found_at]


def _finding(episode: list[Peak]) -> Finding:
    def of(peak: Peak, advice: str) -> Finding:
        measure = "L1 norm" if peak.at in GRADIENT_ATS else "RMS"
        predicate = (
            f"spikes in step {peak.step}: its {measure} is {peak.ratio:,.0f} times its recent "
            f"level.{advice}"
        )
        site = peak.name, peak.at.removeprefix("model_")
        return found("spike", "warning", site, peak.ratio, predicate, step=peak.step)

    first = episode[0]
    if first.at == MODEL_INPUT:
        advice = "Look at that step's batch, and at how it was read and normalised."
    elif first.at in (*GRADIENT_ATS, MODEL_OUTPUT):
        advice = "No layer's values did, so look at that step's targets and loss."
    else:
        advice = "It is the first site to do so: look at that step's batch and the code before it."
    return of(first, f" {advice}").also_at(of(each, "") for each in episode[1:])


def _of_incident(event: RunEvent) -> Finding:
    site = event.details.get("name") or "", "output"
    predicate = f"spikes in step {event.step}. The incident of that step has the details."
    return found("spike", "warning", site, 0, predicate, step=event.step)
