"""Decides whether a step may be applied, from the model's output and the parameters' gradients."""

import contextlib
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from pyhookext.hooks.passes import Call
from pyhookext.hooks.sink import UnobservableError
from pyhookext.hooks.sites import Sites
from pyhookext.kernels import site_state
from pyhookext.kernels.site_table import SiteTable, to_host
from pyhookext.monitor.batches import ParameterBatches
from pyhookext.monitor.parameters import Parameters
from pyhookext.monitor.reader import Reader
from pyhookext.monitor.recorder import Recorder, Settings
from pyhookext.record import nonfinite
from pyhookext.record.nonfinite import FORWARD_ATS, NonFinite, Onset
from pyhookext.record.record import MODEL_OUTPUT
from pyhookext.torch_internals.training import identities

_NO_GRAD = "without gradients"


class Guard:
    """It has tables of its own, which cover every step and every parameter."""

    def __init__(self, recorder: Recorder, reader: Reader, parameters: Parameters) -> None:
        self._recorder, self._reader, self._parameters = recorder, reader, parameters
        self._own = Recorder(Settings())
        self._own.sites = Sites.from_dicts({"ats": ["param_grad"]})
        self._gradients = ParameterBatches(self._own, "param_grad", checking=True)
        self._final = ParameterBatches(self._own, "param_grad", checking=True)
        self._forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self._recorder, self._reader, self._parameters)

    def _forget(self) -> None:
        # Each pass has a site of its own, since only those that reach the weights count.
        self._passes: dict[Hashable, str] = {}
        self._backpropagated: set[str] = set()
        self._dropped = False
        # The gradients that were checked, if any.
        self._checked: list[tuple[int, int]] = []

    def saw_output(self, tensor: Tensor, call: Call, training: bool) -> None:
        name = (
            self._passes.setdefault(call.during, str(len(self._passes))) if training else _NO_GRAD
        )
        with contextlib.suppress(UnobservableError):
            self._own.add((name, MODEL_OUTPUT), tensor, mask=call.mask)

    def saw_gradient(self, call: Call) -> None:
        if call.during in self._passes:
            self._backpropagated.add(self._passes[call.during])

    def begin_pass(self) -> None:
        """Gradients that were cleared without a step belonged to a batch that the user dropped."""
        if self._checked and all(each is None for each in self._parameters.find().gradients()):
            self._backpropagated, self._checked, self._dropped = set(), [], True

    def after_backward(self, loss_scale: Tensor | None) -> None:
        found = self._parameters.find()
        self._gradients.add(found.listing, found.gradients(), loss_scale, replacing=True)
        self._checked = identities(each.grad for each in found.holders)

    def before_update(self, loss_scale: Tensor | None, excused: bool, again: bool) -> None:
        """Check gradients that no backward pass of the model made, or `again` any that changed."""
        found = self._parameters.find()
        now = identities(each.grad for each in found.holders)
        if now and not excused and (not self._checked or (again and now != self._checked)):
            self._final.add(found.listing, found.gradients(), loss_scale)
            self._checked = now

    def check(self) -> NonFinite | None:
        """The one sync of a step."""
        recorder = self._recorder
        own = list(self._own.tables.values())
        tables = [*own, *([] if recorder.paused else recorder.tables.values())]
        states = dict(zip(tables, to_host([each.states() for each in tables]), strict=True))
        found = self._fault(states) if any(map(_holds_nonfinite, states.values())) else None
        self._own.end_step()
        self._forget()
        return found

    def _fault(self, states: dict[SiteTable, Tensor]) -> NonFinite | None:
        counted = self._backpropagated or {*self._passes.values(), _NO_GRAD}
        seen = nonfinite.faults(Reader(self._own).moments_only(states, running_step=True))
        faults = [x for x in seen if x.site[1] != MODEL_OUTPUT or x.site[0] in counted]
        step = self._recorder.step
        if not self._recorder.paused:
            running = self._reader.moments_only(states, running_step=True)
            watched = nonfinite.faults(running)
            if watched and (faults or any(self._is_decisive(each, states) for each in watched)):
                ever = self._reader.with_carried(self._reader.moments_only(states))
                return nonfinite.origin(ever, watched[0]).where
        if not faults:
            return None
        name, at = faults[0].site
        return NonFinite(step, "", "output") if at == MODEL_OUTPUT else NonFinite(step, name, at)

    def _is_decisive(self, fault: Onset, states: dict[SiteTable, Tensor]) -> bool:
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


def _holds_nonfinite(states: Tensor) -> bool:
    return bool(states[:, [site_state.NAN_OR_POSINF, site_state.NEGINF]].any())
