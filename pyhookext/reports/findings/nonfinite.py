"""NaN and infinity: where they began, and those that did no harm."""

import itertools
import math
from collections.abc import Iterator

from pyhookext.hooks.sites import Site
from pyhookext.record.incident import Incident, incidents_of
from pyhookext.record.nonfinite import Onset, faults, onsets, origin
from pyhookext.record.record import LEARNING_RATE, MODEL_INPUT, MODEL_OUTPUT, Record
from pyhookext.record.rows import integers
from pyhookext.reports.findings.columns import (
    GRADIENT_ATS,
    has_weights,
    in_execution_order,
    value_at,
)
from pyhookext.reports.findings.finding import Finding, Severity, found

_LAYER_GRADIENTS = ("grad_output", "grad_input")
_AT_OF_PHASE = {
    "input": "input",
    "weights": "param",
    "loss": "grad_output",
    "backward": "grad_input",
    "update": "param_update",
}
_OUTSIDE = {
    "input": "The model's input was not finite in step {}.",
    "loss": "The loss, outside the model, gave a gradient that was not finite in step {}.",
}
_EXPLAIN = " Watch with explain=True for the op, the line and the sample."
_SCALER = " A GradScaler does that on purpose: pass it as scaler= to unscale the gradients."


def nonfinite(record: Record) -> Iterator[Finding]:
    every = faults(record)
    harmless = _harmless(record, every)
    every = every[len(harmless) :]
    source = origin(record, every[0]) if every else None
    incident = next((each for each in incidents_of(record) if each.kind == "nonfinite"), None)
    first: Finding | None = None
    if incident and (source is None or _tells_more(incident, source)):
        first = _of_incident(incident, _count(source) if source else 0)
    elif source:
        what, hint = "is where non-finite values began,", _hint(record, source) + _EXPLAIN
        first = _of_onset(source, "error", what, hint)
    if first:
        yield first
        later = (_of_onset(x, "error") for x in every if x.site[1] in record.chosen.ats)
        yield from (each for each in later if (each.name, each.at) != (first.name, first.at))
    for onset in harmless:
        if seems_scaled(record):
            yield _of_onset(onset, "note", "overflowed and spoilt no weight,", _SCALER)
        else:
            yield _of_onset(onset, "note", "met an infinite slope that reached no parameter,")


def seems_scaled(record: Record) -> bool:
    """Whether gradients overflow fp16 under a GradScaler that the monitor was not given."""
    every = [] if record.run.scaled else faults(record)
    if not every or record.sites[record.index[every[0].site]].dtype != "float16":
        return False
    return every[0].site[1] in GRADIENT_ATS and _trained_on(record, every, every[0].step)


def site_of(incident: Incident) -> Site:
    return incident.name or "", _AT_OF_PHASE.get(incident.phase or "", "output")


def _tells_more(incident: Incident, source: Onset) -> bool:
    names_cause = incident.op or incident.name or incident.phase in _OUTSIDE
    step = incident.step or 0
    return step < source.step or (step == source.step and bool(names_cause))


def _of_incident(incident: Incident, count: int) -> Finding:
    outside = None if incident.op else _OUTSIDE.get(incident.phase or "")
    sentence = outside.format(incident.step) if outside else incident.summary
    sentence += " The incident of that step has the details."
    return Finding("nonfinite", "error", *site_of(incident), count, sentence, step=incident.step)


def _of_onset(
    onset: Onset, severity: Severity, what: str = "became non-finite", hint: str = ""
) -> Finding:
    counts = {"NaN": onset.nan, "+inf": onset.posinf, "-inf": onset.neginf}
    held = " and ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    # A state of version 1 has the counts only while that step is in its history.
    predicate = f"{what} in step {onset.step}{f', with {held}' if held else ''}.{hint}"
    site = onset.where.name, onset.where.at
    return found("nonfinite", severity, site, _count(onset), predicate, step=onset.step)


def _count(onset: Onset) -> int:
    return onset.nan + onset.posinf + onset.neginf


def _hint(record: Record, source: Onset) -> str:
    given = (x for kind in (0, 1) for x in onsets(record, kind) if x.site[1] == MODEL_INPUT)
    if any(each.step == source.step for each in given):
        return " The model's own input was not finite in that step, so look at the batch first."
    if source.site == (next(reversed(record.chosen.called), None), "grad_output"):
        return " No watched layer runs later, so look at the loss and its targets."
    return ""


def _harmless(record: Record, every: list[Onset]) -> list[Onset]:
    """The first faults, as long as they stay in gradients that no weight takes in.

    In `sqrt(relu(x))`, the ReLU's backward drops the infinite slope at 0.
    """
    scaled = seems_scaled(record)
    gradients = [record.sites[place].site for place in record.at(*_LAYER_GRADIENTS)]
    if not every or not (scaled or every[0].site in gradients):
        return []
    earliest = in_execution_order(record, gradients)[-1:]
    tripped = {each.step for each in incidents_of(record) if each.kind == "nonfinite"}
    harmless = []
    for step, onsets_of_step in itertools.groupby(every, lambda each: each.step):
        group = list(onsets_of_step)
        went_on = _trained_on(record, every, step)
        sites = [each.site for each in group]
        in_weights = any(at not in _LAYER_GRADIENTS or has_weights(record, x) for x, at in sites)
        stopped = not (set(earliest) & set(sites) or _spoilt(record, every, step))
        absorbed = (went_on or stopped) and not in_weights
        if step in tripped or not (went_on if scaled else absorbed):
            break
        harmless += group
    return harmless


def _spoilt(record: Record, every: list[Onset], step: int) -> bool:
    """Weights that a step has spoilt show in the next that is recorded."""
    first = min((x.step for x in every if x.site[1] not in GRADIENT_ATS), default=math.inf)
    return first <= step + record.run.every


def _trained_on(record: Record, every: list[Onset], step: int) -> bool:
    """Whether an optimizer went on from that step, with weights that gave finite values."""
    values = record.history.select(integers(record.at(MODEL_OUTPUT, value_at(record))), last=1)
    went_on = bool(record.at(LEARNING_RATE)) and bool((values.keys > step).any())
    return went_on and not _spoilt(record, every, step)
