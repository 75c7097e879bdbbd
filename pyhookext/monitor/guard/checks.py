"""Reads the model's input, output and gradients in every step, in tables of its own."""

import contextlib
import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.hooks.passes import Call
from pyhookext.hooks.sink import UnobservableError
from pyhookext.hooks.sites import Sites
from pyhookext.kernels import moments, site_state
from pyhookext.kernels.site_table import SiteTable, to_host
from pyhookext.monitor.batches import ParameterBatches
from pyhookext.monitor.guard import updates
from pyhookext.monitor.parameters import Parameters
from pyhookext.monitor.reader import Reader
from pyhookext.monitor.recorder import Recorder, Settings
from pyhookext.record import nonfinite
from pyhookext.record.nonfinite import FORWARD_ATS, NonFinite, Onset
from pyhookext.record.record import MODEL_INPUT, MODEL_OUTPUT, Record
from pyhookext.torch_internals.training import identities

# A pass has a site of each of these, under its number within the step.
PASS_ATS = MODEL_INPUT, MODEL_OUTPUT, (OUTPUT_GRADIENT := "grad_output")
UNCLIPPED, _FINAL = "param_grad_unclipped", "param_grad"
_NO_GRAD = "without gradients"
# The steps that tell what is usual at a site.
_HISTORY = 20

States = dict[SiteTable, Tensor]


class Outcome(NamedTuple):
    """Of one step."""

    # Where non-finite values were first seen that must not be applied.
    fault: NonFinite | None
    # Those of the guard's own sites, in the order of execution.
    onsets: list[Onset]
    # The parameters that the update before it made non-finite.
    spoilt: list[str]
    # The norm of the unclipped gradients, or else the RMS of the output, under its `at`.
    magnitude: tuple[str, float] | None
    passes: int
    states: States


class Checks:
    def __init__(self, recorder: Recorder, reader: Reader, parameters: Parameters) -> None:
        self._recorder, self._reader, self._parameters = recorder, reader, parameters
        self._own = own = Recorder(Settings(history=_HISTORY))
        own.sites = Sites.from_dicts({"ats": [UNCLIPPED, _FINAL, *updates.ATS]})
        self._gradients = ParameterBatches(own, UNCLIPPED, checking=True)
        self._final = ParameterBatches(own, _FINAL, checking=True)
        self.updates = updates.UpdateChecks(own, parameters)
        self._rows: dict[tuple[str, int], dict[SiteTable, Tensor]] = {}
        # Whether a sound step has had NaN in its input, as for missing values.
        self._takes_nan = False
        # Whether gradients have come about in a backward pass that went past the model's output.
        self.missed_backward = False
        self._forget()

    def make_room(self) -> None:
        """For all parameters in one page, which takes one launch."""
        self._own.sites.add_parameters(self._parameters.names())

    def _forget(self) -> None:
        # Only the passes that reach the weights count.
        self._passes: dict[Hashable, str] = {}
        self._backpropagated: set[str] = set()
        self._dropped = False
        # The gradients that were checked, if any.
        self._checked: list[tuple[int, int]] = []

    def saw(self, at: str, tensor: Tensor, call: Call, training: bool) -> None:
        """The model's input or output."""
        passes = self._passes
        name = passes.setdefault(call.during, str(len(passes))) if training else _NO_GRAD
        with contextlib.suppress(UnobservableError):
            self._own.add((name, at), tensor, mask=call.mask)

    def saw_gradient(self, gradient: Tensor | None, call: Call, loss_scale: Tensor | None) -> None:
        if (name := self._passes.get(call.during)) is not None:
            self._backpropagated.add(name)
            if gradient is not None:
                with contextlib.suppress(UnobservableError):
                    self._own.add((name, OUTPUT_GRADIENT), gradient, True, loss_scale, call.mask)

    def notice_dropped_batch(self) -> bool:
        """Gradients that were cleared without a step belonged to a batch that the user dropped."""
        if self._checked and all(each is None for each in self._parameters.find().gradients()):
            self._backpropagated, self._checked, self._dropped = set(), [], True
            return True
        return False

    def after_backward(self, loss_scale: Tensor | None) -> None:
        found = self._parameters.find()
        self._gradients.add(found.listing, found.gradients(), loss_scale, replacing=True)
        self._checked = identities(each.grad for each in found.holders)

    def before_update(self, loss_scale: Tensor | None, excused: bool, again: bool) -> None:
        """Check gradients that no backward pass of the model made, or `again` any that changed."""
        if excused or (self._checked and not again):
            return
        found = self._parameters.find()
        now = identities(each.grad for each in found.holders)
        if now and now != self._checked:
            self.missed_backward |= not (self._checked or self._recorder.suspended)
            self._final.add(found.listing, found.gradients(), loss_scale)
            self._checked = now

    def check(self) -> Outcome:
        """The one sync of a step."""
        recorder = self._recorder
        tables = [
            *self._own.tables.values(),
            *([] if recorder.paused else recorder.tables.values()),
        ]
        states = dict(zip(tables, to_host([each.states() for each in tables]), strict=True))
        fault, onsets = None, []
        if any(map(_holds_nonfinite, states.values())):
            onsets = self._onsets(states)
            fault = self._fault(onsets, states)
        self._takes_nan |= not fault and any(each.site[1] == MODEL_INPUT for each in onsets)
        onsets = [x for x in onsets if x.site[1] != MODEL_INPUT or not self._takes_nan]
        spoilt, magnitude = self.updates.spoilt(onsets), self._magnitude(states)
        outcome = Outcome(fault, onsets, spoilt, magnitude, len(self._passes), states)
        self._own.end_step()
        self._forget()
        return outcome

    def figures(self, outcome: Outcome) -> tuple[Record, Record]:
        """Of the guard's own sites: in that step, and with the history of those before it."""
        reader = Reader(self._own)
        return reader.moments_only(outcome.states, running_step=True), reader.live()

    def _onsets(self, states: States) -> list[Onset]:
        record = Reader(self._own).moments_only(states, running_step=True)
        inputs = [each for each in nonfinite.onsets(record, 0) if each.site[1] == MODEL_INPUT]
        counted = self._backpropagated or {*self._passes.values(), _NO_GRAD}
        seen = sorted([*inputs, *nonfinite.faults(record)])
        return [x for x in seen if x.site[1] not in PASS_ATS or x.site[0] in counted]

    def _fault(self, onsets: list[Onset], states: States) -> NonFinite | None:
        faults = [x.site for x in onsets if x.site[1] in (MODEL_OUTPUT, UNCLIPPED, _FINAL)]
        if not self._recorder.paused:
            watched = nonfinite.faults(self._reader.moments_only(states, running_step=True))
            if watched and (faults or any(self._is_decisive(each, states) for each in watched)):
                ever = self._reader.with_carried(self._reader.moments_only(states))
                return nonfinite.origin(ever, watched[0]).where
        if not faults:
            return None
        name, at = faults[0]
        site = ("", "output") if at == MODEL_OUTPUT else (name, _FINAL)
        return NonFinite(self._recorder.step, *site)

    def _is_decisive(self, fault: Onset, states: States) -> bool:
        """Whether a watched site stops a step whose output and gradients give no reason to.

        An infinite slope that reached no parameter does not, nor does a pass that was not used.
        """
        if not self._checked:
            return True
        if fault.site[1] not in FORWARD_ATS:
            return fault.site[1] in ("param", "param_update")
        all_used = not self._dropped and self._backpropagated >= set(self._passes.values())
        trained = [
            x for key, x in self._recorder.recorded.items() if key[0] == fault.site and key[2]
        ]
        return all_used and any(
            states[x.table][x.buffers.index, site_state.NAN_OR_POSINF] for x in trained
        )

    def _magnitude(self, states: States) -> tuple[str, float] | None:
        at = UNCLIPPED if self._checked else MODEL_OUTPUT
        squares = count = 0.0
        for table, rows in self._rows_at(at).items():
            words = moments.as_float64(states[table][rows, site_state.RUNNING], table.real)
            # A scaler's overflow leaves no figure to compare.
            if at == UNCLIPPED and words[:, moments.NONFINITE].any():
                return None
            found = moments.unpack(words)
            squares += float(torch.hypot(found.mean, found.spread).square() @ found.finite.double())
            count += int(found.finite.sum())
        return (at, math.sqrt(squares / (1 if at == UNCLIPPED else count))) if count else None

    def _rows_at(self, at: str) -> dict[SiteTable, Tensor]:
        if (key := (at, len(self._own.recorded))) not in self._rows:
            rows: dict[SiteTable, list[int]] = {}
            for each in (x for x in self._own.find() if x.site[1] == at):
                rows.setdefault(each.table, []).append(each.buffers.index)
            self._rows = {key: {x: torch.tensor(own, device="cpu") for x, own in rows.items()}}
        return self._rows[key]


def _holds_nonfinite(states: Tensor) -> bool:
    return bool((states[:, site_state.NAN_OR_POSINF] | states[:, site_state.NEGINF]).any())
