"""Checks every step, decides whether it may be applied, and has the cause of a fault found."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from pyhookext.errors import Error, notify, type_name, warn_without_raising
from pyhookext.incidents.explain import with_batch
from pyhookext.incidents.model_call import ModelCall
from pyhookext.incidents.values import count_nonfinite
from pyhookext.monitor.guard import nonfinite_cause, spike_cause
from pyhookext.monitor.guard.agreement import Agreement
from pyhookext.monitor.guard.checks import PASS_ATS, Checks, Outcome
from pyhookext.monitor.guard.incident_list import IncidentList
from pyhookext.monitor.guard.kept_calls import KeptCalls
from pyhookext.monitor.guard.level import Level
from pyhookext.monitor.guard.tripped_step import TrippedStep
from pyhookext.monitor.optimizer_hooks import SKIP, Objection
from pyhookext.monitor.parameters import Parameters
from pyhookext.monitor.reader import Reader
from pyhookext.monitor.recorder import Recorder
from pyhookext.ranks import rank_and_count
from pyhookext.record.incident import Incident, Kind
from pyhookext.wrappers import plain_names, unwrap

POLICIES = ("record", "warn", "raise", "skip")
_STOPPING = ("raise", "skip")
_MOST_SKIPPED_IN_A_ROW = 20
# What a rank tells the others. Gradients are shared, so a rank's own pass says more.
_SOUND, _SPIKE, _IN_THE_GRADIENTS, _IN_ITS_PASS = range(4)


class IncidentError(Error, FloatingPointError):
    """A step went wrong, and the optimizer has not applied it."""

    def __init__(self, message: str, incident: Incident | None = None) -> None:
        super().__init__(message)
        self.incident = incident


class Policy(NamedTuple):
    """By the kind of incident."""

    nonfinite: str = "record"
    spike: str = "record"


class Guard:
    def __init__(
        self, recorder: Recorder, reader: Reader, parameters: Parameters, policy: Policy
    ) -> None:
        self._recorder, self._reader = recorder, reader
        self.parameters, self.policy = parameters, policy
        self.checks, self.incidents = Checks(recorder, reader, parameters), IncidentList(recorder)
        # Set for `explain=True`.
        self.calls: KeptCalls | None = None
        self._agreement: Agreement | None = None
        self._warned: set[str] = set()
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self._recorder, self._reader, self.parameters, self.policy)

    def start(self, with_optimizer: bool) -> None:
        self.checks.make_room()
        if with_optimizer and any(each in _STOPPING for each in self.policy):
            self._agreement = Agreement(self.parameters.model)

    def reset(self) -> None:
        self.incidents.kept = []
        self._levels: dict[str, Level] = defaultdict(Level)
        self._skipped_in_a_row = 0
        self._last_update: int | None = None
        # Whether non-finite steps are going through. Those after the first only follow from it.
        self._spoiling = False

    def close(self) -> None:
        for each in (self.calls, self._agreement):
            if each:
                each.close()

    def begin_pass(self) -> None:
        if self._agreement:
            self._agreement.notice_pass()
        if self.checks.notice_dropped_batch() and self.calls:
            self.calls.forget()

    def after_update(self, applied: bool) -> None:
        self.checks.updates.after_update(applied)
        if applied:
            self._last_update = None if self._spoiling else self._recorder.step

    def check(
        self, optimizer: torch.optim.Optimizer | None, automatic: bool, first: bool = True
    ) -> Objection:
        """`automatic` unless the user ends the step. A closure's later runs are not `first`."""
        outcome, model = self.checks.check(), self.parameters.model
        calls = self.calls.take(model) if self.calls else None
        own, usual = self._judge(outcome, first)
        severity, rank = own, None
        if automatic and self._agreement:
            severity, rank = self._agreement.gravest(own, model)
        if severity == _SOUND:
            self._skipped_in_a_row, self._spoiling = 0, False
            return None

        kind: Kind = "spike" if severity == _SPIKE else "nonfinite"
        action, reason = self._action(kind, automatic)
        is_new = not (self._spoiling and kind == "nonfinite")
        self._spoiling = kind == "nonfinite" and action not in _STOPPING
        if action != "raise" and not (is_new and self.incidents.has_room(kind)):
            return SKIP if action == "skip" else None

        incident = _reported_by(rank, kind, self._recorder.step)
        if own == severity or own > _SPIKE:
            incident = self._investigate(kind, outcome, usual, calls, optimizer)
        if own == _IN_THE_GRADIENTS and severity == _IN_ITS_PASS and not incident.phase:
            incident = replace(incident, notes=(f"It began on rank {rank}.",))
        held_back = automatic and action in _STOPPING and incident.phase != "update"
        incident = replace(incident, skipped=held_back, rank=_own_rank())
        if kind == "nonfinite":
            self._last_update = None
            incident = incident.noting(*_spoilt_statistics(model) if held_back and model else ())
        return self._act(self.incidents.add(incident), action, reason)

    def _judge(self, outcome: Outcome, first: bool) -> tuple[int, float | None]:
        """How grave this rank's step is, and for a spike the usual level."""
        if outcome.fault or (outcome.spoilt and self._last_update is not None):
            in_pass = outcome.spoilt or any(x.site[1] in PASS_ATS for x in outcome.onsets)
            return _IN_ITS_PASS if in_pass else _IN_THE_GRADIENTS, None
        if not (first and outcome.magnitude):
            return _SOUND, None
        at, value = outcome.magnitude
        usual = self._levels[at].usual_if_spike(value)
        return _SOUND if usual is None else _SPIKE, usual

    def _action(self, kind: str, automatic: bool) -> tuple[str, str]:
        """What to do, and why that is not what was asked for."""
        action: str = getattr(self.policy, kind)
        if action != "skip":
            return action, ""
        if not automatic:
            return "raise", "Only the optimizer's step can be skipped, and this is mon.step()."
        if self._agreement and self._agreement.ranks == "absent":
            return "raise", (
                "The step cannot be skipped, since the other ranks would not know. Watch on every "
                "rank, and give each the same number of steps."
            )
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row > _MOST_SKIPPED_IN_A_ROW:
            self._skipped_in_a_row = 0
            return "raise", (
                f"The {_MOST_SKIPPED_IN_A_ROW} steps in a row before this one were skipped, so "
                "training has stalled. mon.incidents has the first."
            )
        return action, ""

    def _investigate(
        self,
        kind: Kind,
        outcome: Outcome,
        usual: float | None,
        calls: list[ModelCall] | None,
        optimizer: torch.optim.Optimizer | None,
    ) -> Incident:
        model = unwrap(self.parameters.model or nn.Module())
        read = {each.name for each in self.checks.updates.listing}
        step = TrippedStep(
            self._recorder.step, outcome, model, self.parameters, calls, optimizer,
            self._last_update, read,
        )  # fmt: skip
        try:
            if usual is None:
                incident, call = nonfinite_cause.find_cause(step)
            else:
                own = self.checks.figures(outcome)
                incident, call = spike_cause.find_cause(step, usual, own, self._reader)
            return with_batch(step.placed_in_the_step(incident, call), call, model)
        # The step must be held back all the same, as when memory runs out here.
        except Exception as error:
            note = f"The search for the cause failed: {type_name(error)}: {error}"
            return _reported_by(None, kind, step.number).noting(note)

    def _act(self, incident: Incident, action: str, reason: str) -> Objection:
        if action == "raise":
            if not reason and incident.phase not in ("weights", "update"):
                reason = f"on_{incident.kind}='skip' or 'warn' lets training go on."
            return IncidentError(str(incident.noting(*filter(None, [reason]))), incident)
        if action != "record" and incident.kind not in self._warned:
            self._warned.add(incident.kind)
            later = "Later incidents of this kind are in the monitor's report, with no warning."
            if action == "warn":
                notify(str(incident.noting(later)))
            else:
                warn_without_raising(str(incident.noting(later, *self._if_alone())))
        return SKIP if action == "skip" else None

    def _if_alone(self) -> list[str]:
        if self._agreement and self._agreement.ranks == "independent":
            return ["Each rank decides alone, since neither DDP nor FSDP shares this model."]
        return []


def _reported_by(rank: int | None, kind: Kind, step: int) -> Incident:
    """An incident of which nothing more is known."""
    who = "The run" if rank is None else f"Rank {rank}"
    what = "a spike" if kind == "spike" else "NaN or infinity"
    return Incident(kind, step, f"{who} met {what} in step {step}.")


def _own_rank() -> int | None:
    rank, count = rank_and_count()
    return rank if count > 1 else None


def _spoilt_statistics(model: nn.Module) -> list[str]:
    """They change in the forward pass, which holding back the step does not undo."""
    for key, buffer in model.named_buffers():
        if key.endswith(("running_mean", "running_var")) and count_nonfinite(buffer):
            return [
                f"The buffer {plain_names(model, [key])[key]!r} is no longer finite, and spoils "
                "the model in eval mode. Call reset_running_stats() on the normalisation layers, "
                "and later steps fill them again."
            ]
    return []
