"""Steps in which a site stands far above its recent level, and then falls back."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pyhookext.record.incident import Incident, incidents_of
from pyhookext.record.record import MODEL_INPUT, MODEL_OUTPUT, Record, RunEvent
from pyhookext.record.rows import integers
from pyhookext.reports.findings.columns import (
    GRADIENT_ATS,
    Steps,
    floats,
    in_execution_order,
    over_sites,
)
from pyhookext.reports.findings.finding import Finding, found
from pyhookext.reports.findings.nonfinite import site_of

# Of the events in which a monitor keeps a spike that is about to leave its history.
TOPIC = "spike"
# In recorded steps. The level leaves out the latest few, in which a spike may be building up.
_RECENT, _LAG, FALLS_WITHIN = 32, 2, 8
# docs/findings.md has the measurements behind these. Gradients and losses have far longer tails.
_RATIO, _FEWEST_STEPS = 4, 4
_NOISY_RATIO, _NOISY_FEWEST_STEPS = 10, 16
_PAST_HIGHEST, _DEVIATIONS = 2, 5
_FEWEST_VALUES = 16
_MASK = -1e4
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
    for incident in (each for each in incidents_of(record) if each.kind == "spike"):
        distances = ((incident.step or 0) - (each.step or 0) for each in listed)
        if not any(0 <= each <= FALLS_WITHIN for each in distances):
            listed.append(_of_incident(incident))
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
    ats = MODEL_INPUT, *(at for at in ("input", "output") if at in record.chosen.ats), MODEL_OUTPUT
    forward = floats(record, *ats)
    losses = {place for place in forward if "scalar" in record.sites[place].remarks}
    found = _peaks(record, [place for place in forward if place not in losses], "rms")
    return [*found, *_peaks(record, sorted(losses), "rms", noisy=True), *_gradient_peaks(record)]


def _gradient_peaks(record: Record) -> list[Peak]:
    """A branch's gradient may leap a hundredfold in peace, so all of them together must spike."""
    places = floats(record, *GRADIENT_ATS)
    steps, norms = over_sites(record, places, "l1", "sum")
    columns = _standing_out(norms[None], integers([len(steps)]), noisy=True)[1]
    if not (spiking := set(steps[columns].tolist())):
        return []
    # A model that has converged makes a rare mistake, which is no worse than its first ones.
    entry = record.index[in_execution_order(record, (record.sites[n].site for n in places))[0]]
    rises, new_highs = ({x.step for x in _peaks(record, [entry], "l1", y)} for y in (False, True))
    spiking -= rises - new_highs
    return [each for each in _peaks(record, places, "l1") if each.step in spiking]


def peak_event(episode: list[Peak]) -> RunEvent:
    return RunEvent(episode[0].step, TOPIC, {"peaks": [list(each[1:]) for each in episode]})


def _peaks(record: Record, places: list[int], name: str, noisy: bool = False) -> list[Peak]:
    """A gradient goes by its L1 norm, which under a mean loss a smaller batch does not raise."""
    found = []
    for start in range(0, len(places), _SITES_AT_ONCE):
        steps = Steps(record, some := places[start : start + _SITES_AT_ONCE])
        rows, columns, ratios = _standing_out(steps[name], steps.lengths, noisy)
        if not len(rows):
            continue
        count, low, high = (steps[each][rows, columns] for each in ("count", "min", "max"))
        # An additive mask comes with the first padded batch.
        is_mask = (low <= _MASK) & (low <= -100 * high.abs())
        kept = (name == "l1") | ((noisy | (count >= _FEWEST_VALUES)) & ~is_mask)
        table = (each[kept].tolist() for each in (rows, steps.numbers[rows, columns], ratios))
        for row, step, ratio in zip(*table, strict=True):
            site = record.sites[some[row]]
            found.append(Peak(step, site.name, site.at, ratio))
    return found


def _standing_out(series: Tensor, lengths: Tensor, noisy: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The rows and columns of the spikes in [site, step], and how far each is above its level."""
    values = series.log().nan_to_num(-math.inf, -math.inf, -math.inf)
    padded = functional.pad(values, (_RECENT + _LAG, FALLS_WITHIN), value=-math.inf)
    if noisy:
        highest = padded.cummax(1).values[:, _RECENT - 1 :]
    else:
        highest = functional.max_pool1d(padded, _RECENT, 1)
    highest = highest[:, : values.size(1)]
    is_new = (values >= highest + math.log(_PAST_HIGHEST)) & highest.isfinite()
    rows, columns = is_new.nonzero().unbind(1)

    def around(start: int, count: int) -> Tensor:
        some = padded[rows[:, None], columns[:, None] + torch.arange(count, device="cpu") + start]
        return some.where(some.isfinite(), math.nan)

    recent, later = around(0, _RECENT), around(_RECENT + _LAG + 1, FALLS_WITHIN)
    level, known = recent.nanmedian(1).values, recent.isfinite().sum(1)
    # A few steps say little about the spread.
    deviation = (recent - level[:, None]).square().nanmean(1).sqrt() * (1 + _FEWEST_STEPS / known)
    height = values[rows, columns] - level
    ratio, fewest = (_NOISY_RATIO, _NOISY_FEWEST_STEPS) if noisy else (_RATIO, _FEWEST_STEPS)
    falls = (later <= (level + height / 2)[:, None]).any(1)
    kept = (
        (height >= math.log(ratio))
        & (height >= _DEVIATIONS * deviation)
        & (known >= fewest)
        & (falls | (columns + FALLS_WITHIN >= lengths[rows]))
    )
    return rows[kept], columns[kept], height[kept].clamp(max=700).exp()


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


def _of_incident(incident: Incident) -> Finding:
    """The guard sees the steps that `every` leaves out."""
    sentence = f"{incident.summary} The incident of that step has the details."
    return Finding("spike", "warning", *site_of(incident), 0, sentence, step=incident.step)
