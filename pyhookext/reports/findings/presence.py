"""Values that should not be there, and sites that should."""

import itertools
import math
from collections.abc import Iterator

from pyhookext.hooks.sites import NO_GRADIENT, Site
from pyhookext.record.nonfinite import Onset, faults, origin
from pyhookext.record.record import LEARNING_RATE, MODEL_OUTPUT, Record
from pyhookext.record.rows import integers
from pyhookext.reports.findings.columns import (
    GRADIENT_ATS,
    has_weights,
    in_execution_order,
    value_at,
)
from pyhookext.reports.findings.finding import Finding, Severity, found, subject

PERIOD = "before this report"
_LAYER_GRADIENTS = ("grad_output", "grad_input")


def nonfinite(record: Record) -> Iterator[Finding]:
    every = faults(record)
    harmless = _harmless(record, every)
    if every := every[len(harmless) :]:
        source = origin(record, every[0])
        later = [x for x in every if x.site != source.site and x.site[1] in record.chosen.ats]
        for onset in (source, *later):
            what = "is where non-finite values began," if onset is source else "became non-finite"
            yield _nonfinite(onset, "error", what)
    for onset in harmless:
        yield _nonfinite(onset, "note", "met an infinite slope that reached no parameter,")


def _nonfinite(onset: Onset, severity: Severity, what: str) -> Finding:
    counts = {"NaN": onset.nan, "+inf": onset.posinf, "-inf": onset.neginf}
    held = " and ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    # A state of version 1 has the counts only while that step is in its history.
    predicate = f"{what} in step {onset.step}{f', with {held}' if held else ''}."
    site, total = (onset.where.name, onset.where.at), sum(counts.values())
    return found("nonfinite", severity, site, total, predicate, step=onset.step)


def _harmless(record: Record, every: list[Onset]) -> list[Onset]:
    """The first faults, as long as they stay in the gradients of layers without weights.

    In `sqrt(relu(x))`, the ReLU's backward drops the infinite slope at 0.
    """
    if not every or every[0].site[1] not in _LAYER_GRADIENTS:
        return []
    gradients = (record.sites[place].site for place in record.at(*_LAYER_GRADIENTS))
    earliest = in_execution_order(record, gradients)[-1]
    tripped = {each.step for each in record.events if each.topic == "incident"}
    values = record.history.select(integers(record.at(MODEL_OUTPUT, value_at(record))))
    trains = bool(record.at(LEARNING_RATE)) and len(values.keys) > 0
    spoilt = min((x.step for x in every if x.site[1] not in _LAYER_GRADIENTS), default=math.inf)
    harmless = []
    for step, onsets in itertools.groupby(every, lambda each: each.step):
        group = list(onsets)
        sites = [each.site for each in group]
        # Spoilt weights show in the next step that is recorded.
        if step in tripped or spoilt <= step + record.run.every:
            break
        went_on = trains and int(values.keys.max()) > step
        absorbed = earliest not in sites or (went_on and spoilt == math.inf)
        if not absorbed or any(has_weights(record, name) for name, _ in sites):
            break
        harmless += group
    return harmless


def never_fired(record: Record) -> Iterator[Finding]:
    """An `at` with no data at all, such as the gradients of an inference run, is no finding."""
    chosen = record.chosen
    live_ats = {at for _, at in record.index if at in chosen.ats}
    silent: dict[str, Site] = {}
    for site in chosen.wanted():
        name, at = site
        # Inputs, integers and frozen layers ask for no gradient, so none is missing.
        normal = chosen.notes.get(site) == NO_GRADIENT
        # Fused attention takes a dropout's probability and never calls it.
        normal |= bool(live_ats) and "Dropout" in chosen.kinds.get(name, "")
        if site in record.index or (live_ats and at not in live_ats) or normal:
            continue
        # A layer that did not run has no gradient either, which goes without saying.
        if name not in silent or (silent[name][1] in GRADIENT_ATS and at not in GRADIENT_ATS):
            silent[name] = site
    for site in silent.values():
        sentence = f"{subject(*site)} was never seen: {chosen.reason(site, [], PERIOD)}"
        yield Finding("never_fired", "note", *site, 0, sentence)
