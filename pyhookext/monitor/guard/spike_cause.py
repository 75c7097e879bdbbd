"""Finds where a spike first shows, by comparing each place with its own usual level."""

import contextlib
import statistics
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.hooks.sites import Site
from pyhookext.incidents import hints, replay, samples
from pyhookext.incidents.model_call import ModelCall
from pyhookext.incidents.values import real_values
from pyhookext.kernels import moments
from pyhookext.monitor.guard.checks import OUTPUT_GRADIENT, PASS_ATS, UNCLIPPED
from pyhookext.monitor.guard.tripped_step import Cause, TrippedStep
from pyhookext.monitor.reader import Reader
from pyhookext.record.incident import Incident, Phase
from pyhookext.record.record import MODEL_INPUT, MODEL_OUTPUT, Record
from pyhookext.statistics.figures import figure
from pyhookext.statistics.stats import stats

# A gradient can grow as the square of an input, so this much can be behind the smallest spike.
_STANDS_OUT = 2.5
_RECENT_STEPS = 20
# A sample that is this much smaller than the largest does not carry the spike.
_MINOR = 8
_CALLED = {
    MODEL_INPUT: "the model's input",
    MODEL_OUTPUT: "the model's output",
    OUTPUT_GRADIENT: "the gradient of the model's output",
}


class _Jump(NamedTuple):
    site: Site
    rms: float
    usual: float

    def __str__(self) -> str:
        name, at = self.site
        what = _CALLED.get(at) or f"the {'gradient' if at == UNCLIPPED else at} of {name!r}"
        return f"{what} has an RMS of {self.rms:.3g}, against a usual {self.usual:.3g}"


def find_cause(
    step: TrippedStep, usual: float, own: tuple[Record, Record], watched: Reader
) -> Cause:
    """`own` is what `Checks.figures` gives."""
    assert step.outcome.magnitude
    at, value = step.outcome.magnitude
    what = "gradients' norm" if at == UNCLIPPED else "model's output"
    jumps = _jumps(own[0], _usual_levels(own[1]))
    of_passes = [each for each in jumps if each.site[1] in PASS_ATS]
    number = max(of_passes, key=lambda x: x.rms / x.usual).site[0] if of_passes else ""
    outer = {x.site[1]: x for at in PASS_ATS for x in of_passes if x.site == (number, at)}
    micro_batch = int(number) if number.isdigit() and step.outcome.passes > 1 else None
    calls = [x for x in step.calls or () if micro_batch in (None, x.pass_number)]

    # Layers that have merely drifted since they were last recorded are not to blame for a target.
    layer, call, rows, notes = None, next(iter(calls), None), None, []
    if outer.keys() != {OUTPUT_GRADIENT}:
        layers = _usual_levels(watched.record((x, "output") for x in watched.names("output")))
        running = watched.moments_only(watched.states(), running_step=True)
        layer = _first_layer(running, layers, watched.blank().chosen.called)
        try:
            if step.calls is not None and (found := _replayed(step, calls, layers)):
                layer, call, rows = found
        except Exception as error:
            notes.append(replay.failure(error))

    phase = _phase(outer, layer)
    cause = outer.get(MODEL_INPUT) or layer or outer.get(OUTPUT_GRADIENT)
    if cause and cause is not layer:
        call, rows = _outer_rows(step, calls, cause) or (call, None)
    gradients = {x.site[0]: x for x in jumps if x.site[1] == UNCLIPPED}
    backward_order = reversed(step.parameters.find().listing)
    gradient = next((gradients[x.name] for x in backward_order if x.name in gradients), None)
    name = layer.site[0] if layer else None
    if name is None and phase == "input":
        name = next(iter(watched.blank().chosen.called), None)
    elif name is None and gradient and phase != "forward":
        name = gradient.site[0].rpartition(".")[0]
    chain = [outer.get(MODEL_INPUT), layer, *map(outer.get, PASS_ATS[1:]), gradient]
    where = f" It first shows in {name!r}." if name else ""
    incident = Incident(
        "spike",
        step.number,
        f"The {what} rose to {value:.3g} in step {step.number}, {value / usual:,.0f} times its "
        f"recent level.{where}",
        phase,
        name,
        samples=_carriers(rows, cause.usual) if cause and rows is not None else (),
        micro_batch=micro_batch,
        chain=tuple(str(each) for each in chain if each),
        hint={"input": hints.INPUT, "loss": hints.TARGETS}.get(phase, hints.SPIKE),
        notes=tuple(notes),
    )
    return replace(incident, notes=(hints.EXPLAIN_SPIKE,)) if step.calls is None else incident, call


def _phase(outer: dict[str, _Jump], layer: _Jump | None) -> Phase:
    if MODEL_INPUT in outer:
        return "input"
    if layer or MODEL_OUTPUT in outer:
        return "forward"
    return "loss" if outer else "backward"


def _key(site: Site) -> Site:
    """The passes of a step are alike."""
    return ("", site[1]) if site[1] in PASS_ATS else site


def _usual_levels(record: Record) -> dict[Site, float]:
    values: dict[Site, list[float]] = {}
    for site, place in record.index.items():
        recent = record.history.of(place)[1][-_RECENT_STEPS:]
        rms = figure(moments.unpack(recent), "rms").tolist()
        values.setdefault(_key(site), []).extend(each for each in rms if each > 0)
    return {site: statistics.median(own) for site, own in values.items() if own}


def _jumps(now: Record, usual: dict[Site, float]) -> list[_Jump]:
    pairs = zip(now.index, now.figures["rms"].tolist(), strict=True)
    jumps = (_Jump(site, rms, usual[_key(site)]) for site, rms in pairs if _key(site) in usual)
    return [each for each in jumps if each.rms > _STANDS_OUT * each.usual]


def _first_layer(now: Record, usual: dict[Site, float], order: dict[str, None]) -> _Jump | None:
    jumps = {each.site: each for each in _jumps(now, usual)}
    return next((jumps[name, "output"] for name in order if (name, "output") in jumps), None)


def _replayed(
    step: TrippedStep, calls: list[ModelCall], usual: dict[Site, float]
) -> tuple[_Jump, ModelCall, Tensor | None] | None:
    """The first layer that stands out, and the RMS of its samples."""
    found: list[tuple[_Jump, ModelCall, Tensor | None]] = []

    def look(name: str, output: Tensor) -> None:
        if not found and (values := real_values(output)) is not None:
            jump = _Jump(
                (name, "output"), stats(values, histogram=False).rms, usual[name, "output"]
            )
            if jump.rms > _STANDS_OUT * jump.usual:
                dim = step.layout.dim(values, call)
                rows = None if dim is None else _rms(samples.by_sample(values, dim)).cpu()
                found.append((jump, call, rows))

    for call in calls or step.calls_to_replay():
        replay.outputs(step.model, call, {name for name, _ in usual}, look)
        if found:
            return found[0]
    return None


def _outer_rows(
    step: TrippedStep, calls: list[ModelCall], jump: _Jump
) -> tuple[ModelCall, Tensor] | None:
    """The call with the largest sample in its input or its output's gradient, and each sample."""
    found = []
    for call in calls:
        tensors = call.tensors if jump.site[1] == MODEL_INPUT else call.output_gradients.get("", [])
        if rows := step.per_sample(tensors, call, _rms):
            found.append((call, torch.stack(rows).amax(0)))
    with contextlib.suppress(ValueError):
        return max(found, key=lambda each: float(each[1].max()))
    return None


def _rms(rows: Tensor) -> Tensor:
    return rows.detach().float().square().mean(1).sqrt()


def _carriers(rows: Tensor, usual: float) -> tuple[int, ...]:
    least = max(_STANDS_OUT * usual, float(rows.max()) / _MINOR)
    return samples.places((rows >= least).tolist())
