"""Turns a trace into an incident: picks the origin to blame, and words it."""

import itertools
import linecache
import os
from dataclasses import replace

from pyhookext.incidents import hints
from pyhookext.incidents.model_call import ModelCall
from pyhookext.incidents.provenance import Link, Origin, Place
from pyhookext.incidents.tracer import Symptom, Tracer
from pyhookext.record.incident import Incident, Phase
from pyhookext.text import counted

_LINKS_SHOWN = 4
_PHASES = {
    "forward": "the forward pass",
    "loss": "the loss",
    "backward": "the backward pass",
    "update": "the update",
}


def blame(tracer: Tracer, step: int | None) -> tuple[Incident, ModelCall | None] | None:
    """The incident and the call that it happened in, unless nothing that matters is non-finite."""
    if not tracer.symptoms:
        return None
    symptom = min(tracer.symptoms, key=lambda each: each.link.origin.rank)
    way = [*symptom.link.way()][::-1]
    origin, first = symptom.link.origin, way[0].origin
    # Infinities that the model is given are a mask only if attention uses them as one.
    if first.input_of and not _is_attention(origin.place):
        origin = first
    call, phase = origin.input_of or origin.place.call, _phase(origin)
    incident = Incident(
        "nonfinite",
        step,
        phase=phase,
        samples=() if phase in ("update", "weights") else origin.samples or (),
        batch_size=tracer.layout.size(call),
        chain=_chain(way, symptom),
    )
    when = "" if step is None else f" in step {step}"
    if origin.holder or origin.input_of:
        return _found_before(incident, origin, when), call
    name = symptom.parameter if phase == "update" else origin.place.name
    summary = (
        f"{origin.place.op} {_made(origin)}{_inside(name)}, in {_PHASES[phase]}"
        f"{when.replace(' in ', ' of ')}."
    )
    hint = _hint(origin, first, way, symptom)
    return replace(_at(incident, origin.place), summary=summary, name=name, hint=hint), call


def _phase(origin: Origin) -> Phase:
    role, place = origin.holder and origin.holder.role, origin.place
    if origin.input_of:
        return "input"
    if role in ("parameter", "buffer"):
        return "weights"
    if role == "gradient":
        return "backward"
    if place.stage == "update":
        return "update"
    return "loss" if role == "output_gradient" or place.name is None else place.stage


def _found_before(incident: Incident, origin: Origin, when: str) -> Incident:
    """For values that came from outside the model, or from before the step."""
    role, name = origin.holder or ("input", "")
    if role in ("parameter", "buffer"):
        summary = f"The {role} {name!r} already held {origin.counts}{when}."
        return replace(incident, summary=summary, name=name.rpartition(".")[0], hint=hints.WEIGHTS)
    if role == "gradient":
        summary = f"The gradient of {name!r} already held {origin.counts}{when}."
        return replace(incident, summary=summary, hint=hints.STALE_GRADIENT)
    if role == "output_gradient":
        summary = f"The loss sent {origin.counts} back to the model's output{when}."
        return replace(incident, summary=summary, hint=hints.LOSS)
    if origin.input_of:
        part = f"input of {origin.input_of.name!r}" if origin.input_of.name else "model's input"
        summary = f"The {part} held {origin.counts or 'non-finite values'}{when}."
        incident = incident if origin.holder else _at(incident, origin.place)
        return replace(incident, summary=summary, hint=hints.INPUT)
    place = origin.place
    summary = f"{place.op}{_inside(place.name)} read a tensor that held {origin.counts}{when}."
    return replace(_at(incident, place), summary=summary, name=place.name, hint=hints.INPUT)


def _at(incident: Incident, place: Place) -> Incident:
    return at_line(replace(incident, op=place.op), place.file, place.line)


def at_line(incident: Incident, file: str | None, line: int | None) -> Incident:
    source = linecache.getline(file or "", line or 0).strip()
    return replace(incident, file=file, line=line, source=source)


def _hint(origin: Origin, first: Origin, way: list[Link], symptom: Symptom) -> str:
    if first is not origin:
        return hints.MASKED_ROW if _is_attention(origin.place) else hints.SPOILT_MASK
    hint = hints.for_op(origin)
    # An earlier symptom would have been chosen, so the result is finite.
    if symptom.parameter and origin.place.stage == "forward" and way[-1].place.stage == "backward":
        return f"{hint} {hints.DISCARDED}".strip()
    return hint


def _chain(way: list[Link], symptom: Symptom) -> tuple[str, ...]:
    """Each origin, the first op of the next few modules, and the symptom."""
    lines, shown, hidden, at = [], 0, 0, None
    for before, link in itertools.pairwise([None, *way]):
        assert link is not None
        is_origin = before is None or before.origin is not link.origin
        moved = before is not None and (before.place[1:3] != link.place[1:3] or not before.previous)
        if is_origin or (moved and shown < _LINKS_SHOWN):
            lines.append(_described(link, is_origin))
            if link.place[3:5] != at and not (is_origin and link.origin.holder):
                at = file, line = link.place[3:5]
                lines[-1] += f" ({os.path.basename(file)}:{line})" if file else ""
            shown, hidden = shown + (not is_origin), 0
        else:
            hidden += 1
    after = f", {counted(hidden, 'op')} later" if hidden else ""
    return (*lines, f"{symptom.what} holds {symptom.link.counts or 'non-finite values'}{after}")


def _described(link: Link, is_origin: bool) -> str:
    place, holder = link.place, link.origin.holder
    if is_origin and holder:
        what = {"input": "an input", "output_gradient": "the gradient of the model's output"}.get(
            holder.role, f"the {holder.role} {holder.name!r}" if holder.name else "a tensor"
        )
        return f"{what} holds {link.counts}"
    did = _made(link.origin) if is_origin else f"passed on {link.counts}"
    return f"{place.op}{_inside(place.name)} {did}"


def _made(origin: Origin) -> str:
    if not origin.counts:
        return "left memory unset"
    return f"{'wrote' if origin.is_mask else 'made'} {origin.counts}"


def _inside(name: str | None) -> str:
    return "" if name is None else f" in {name!r}" if name else " in the model"


def _is_attention(place: Place) -> bool:
    return "softmax" in place.op or "attention" in place.op
