"""Finds the cause of a step's non-finite values: in the weights, by replay, or in the figures."""

from dataclasses import replace

import torch

from pyhookext.incidents import hints, replay
from pyhookext.incidents.blame import at_line
from pyhookext.incidents.values import Counts, count_nonfinite
from pyhookext.monitor.guard.checks import OUTPUT_GRADIENT, PASS_ATS, UNCLIPPED
from pyhookext.monitor.guard.tripped_step import Cause, TrippedStep
from pyhookext.monitor.guard.updates import optimizer_fault
from pyhookext.ranks import rank_and_count
from pyhookext.record.incident import Incident, Phase
from pyhookext.record.nonfinite import FORWARD_ATS
from pyhookext.record.record import MODEL_INPUT, MODEL_OUTPUT
from pyhookext.torch_internals import tracing

_SEEN: dict[str, tuple[Phase, str, str]] = {
    MODEL_INPUT: ("input", "the model's input", hints.INPUT),
    MODEL_OUTPUT: ("forward", "the model's output", ""),
    OUTPUT_GRADIENT: ("loss", "the gradient of the model's output", hints.LOSS),
}
_NOT_AGAIN = (
    "A replay of the step stayed finite, so the op is not known. It may depend on state outside "
    "the model, on compiled code or another rank, or on a term of the loss such as a penalty on "
    "the weights. hx.explain traces a whole step."
)


def find_cause(step: TrippedStep) -> Cause:
    spoilt = _first_spoilt(step)
    if spoilt and (incident := _spoilt_by_update(step, *spoilt)):
        return incident, None
    note = hints.EXPLAIN
    if step.calls is not None:
        note = _NOT_AGAIN
        try:
            if found := _replayed(step):
                return found
        except Exception as error:
            note = replay.failure(error)
    incident = _from_figures(step, spoilt)
    calls = step.calls or []
    call = next((x for x in calls if x.pass_number == (incident.micro_batch or 0)), None)
    if call and incident.phase == "input":
        incident = replace(incident, samples=step.nonfinite_samples(call))
    return replace(incident, notes=(note,)), call


def _replayed(step: TrippedStep) -> Cause | None:
    """One call may feed the next. So the first forward fault is the cause, or else the last."""
    found, calls = None, step.calls_to_replay()
    for place, call in enumerate(calls):
        if incident := replay.trace(step.model, call, step.number):
            is_later = any(
                x.pass_number == call.pass_number and x.name != call.name for x in calls[:place]
            )
            if incident.phase == "input" and is_later:
                incident = replace(incident, phase=None, hint=hints.BETWEEN_PARTS)
            found = incident, call
            if incident.phase not in ("backward", "loss"):
                return found
    # An output that was not finite then, and is now, is what spoilt the kept gradient.
    returned = any(x.nan or x.posinf for call in calls for x in call.outputs)
    returned |= any(each.site[1] == MODEL_OUTPUT for each in step.outcome.onsets)
    return None if returned else found


def _first_spoilt(step: TrippedStep) -> tuple[str, torch.Tensor, Counts] | None:
    """A parameter may hold -inf on purpose, so that alone counts only where an update wrote it."""
    found = step.parameters.find()
    for parameter, holder, values in zip(found.listing, found.holders, found.values(), strict=True):
        counts, by_update = count_nonfinite(values), step.outcome.spoilt
        was_read = parameter.name in step.read_around_updates
        if by_update and was_read and parameter.name not in by_update:
            continue
        if counts and (by_update or not counts.may_be_a_mask):
            return parameter.name, holder, counts
    return None


def _spoilt_by_update(
    step: TrippedStep, name: str, parameter: torch.Tensor, counts: Counts
) -> Incident | None:
    if step.optimizer is None or step.last_update is None:
        return None
    hint = optimizer_fault(step.optimizer, parameter)
    if not (step.outcome.spoilt or (hint and name not in step.read_around_updates)):
        return None
    summary = f"The update of step {step.last_update} left {counts} in {name!r}."
    chain = ("the gradients were finite", f"{type(step.optimizer).__name__} wrote {counts}")
    incident = Incident(
        "nonfinite", step.last_update, summary, "update", name, chain=chain, hint=hint
    )
    caller = tracing.caller({})
    return at_line(incident, caller.file, caller.line)


def _from_figures(step: TrippedStep, spoilt: tuple[str, torch.Tensor, Counts] | None) -> Incident:
    fault, onsets = step.outcome.fault, step.outcome.onsets
    summary = f"NaN or infinity first appeared in {fault or f'step {step.number}'}."
    incident = Incident("nonfinite", step.number, summary)
    seen = [each for each in onsets if each.site[1] in PASS_ATS]
    if spoilt and not (seen and seen[0].site[1] == MODEL_INPUT):
        name, _, counts = spoilt
        chain = (f"the parameter {name!r} holds {counts}",)
        owner = name.rpartition(".")[0]
        return replace(incident, phase="weights", name=owner, chain=chain, hint=hints.WEIGHTS)
    if not seen and fault and fault.at in FORWARD_ATS:
        return incident
    if not seen:
        # Gradients are summed over the ranks, so any of them may be at fault.
        is_known = step.outcome.passes and any(each.site[1] == UNCLIPPED for each in onsets)
        return replace(
            incident, phase="backward" if is_known and rank_and_count()[1] == 1 else None
        )
    number = seen[0].site[0]
    own = [each for each in seen if each.site[0] == number]
    phase, _, hint = _SEEN[own[0].site[1]]
    return replace(
        incident,
        phase=phase,
        micro_batch=int(number) if number.isdigit() and step.outcome.passes > 1 else None,
        chain=tuple(f"{_SEEN[x.site[1]][1]} holds {Counts(*x[3:])}" for x in own),
        hint=hint,
    )
