"""Records parameters, their gradients and their updates, each at its moment in a step."""

from typing import Any

import torch
from torch import Tensor

from pyhookext.errors import warn_without_raising
from pyhookext.monitor.batches import ParameterBatches
from pyhookext.monitor.parameters import PARAMETER_ATS, Found, Parameter, Parameters, has_values
from pyhookext.monitor.recorder import Recorder
from pyhookext.text import listed


class ParameterSites:
    def __init__(self, recorder: Recorder, parameters: Parameters) -> None:
        self._recorder, self._parameters = recorder, parameters
        self._batches = {at: ParameterBatches(recorder, at) for at in PARAMETER_ATS}
        self._listing: list[Parameter] = []
        self._before: dict[str, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ParameterSites, (self._recorder, self._parameters)

    def record_values(self) -> None:
        if found := self.find("param"):
            self._batches["param"].add(found.listing, found.values())

    def record_gradients(self, loss_scale: Tensor | None, excused: bool) -> None:
        if found := self.find("param_grad"):
            gradients = found.gradients()
            self._batches["param_grad"].add(found.listing, gradients, loss_scale, excused=excused)

    def record_unclipped(self, loss_scale: Tensor | None) -> None:
        """After every backward pass, since nothing tells which is the step's last."""
        if found := self.find(at := "param_grad_unclipped"):
            self._batches[at].add(found.listing, found.gradients(), loss_scale, replacing=True)

    def begin_update(self) -> None:
        """Copies the trainable parameters, for as long as the update takes."""
        self._before = {}
        if found := self.find("param_update"):
            self._before = {
                parameter.name: value.detach().clone()
                for parameter, holder, value in zip(*found[:2], found.values(), strict=True)
                if holder.requires_grad and has_values(holder)
            }

    def record_update(self) -> None:
        before, self._before = self._before, {}
        if before and (found := self.find("param_update")):
            pairs = zip(found.listing, found.values(), strict=True)
            changes = [_change(before.get(parameter.name), now) for parameter, now in pairs]
            self._batches["param_update"].add(found.listing, changes)

    def cancel_update(self) -> None:
        self._before = {}

    def find(self, at: str) -> Found | None:
        if at not in self._recorder.sites.ats or self._recorder.paused:
            return None
        found = self._parameters.find()
        if found.listing is not self._listing and self._parameters.model is not None:
            self._listing = found.listing
            self._follow([each.name for each in found.listing])
        return found

    def _follow(self, names: list[str]) -> None:
        """Pruning and parametrizations, for example, give a weight another name."""
        sites, now = self._recorder.sites, set(names)
        ats = [at for at in sites.ats if at in PARAMETER_ATS]
        known = set(sites.parameters)
        lost = [x for x in sites.parameters if x not in now and (x, ats[0]) not in sites.notes]
        new = [name for name in names if name not in known]
        sites.add_parameters([*sites.parameters, *new])
        for recorded in self._recorder.find((name, at) for name in known for at in ats):
            (recorded.remarks.discard if recorded.site[0] in now else recorded.remarks.add)("gone")
        if lost:
            step, instead = self._recorder.step, f" It has gained {listed(new)}." if new else ""
            for site in ((name, at) for name in lost for at in ats):
                sites.notes[site] = f"the model has no such parameter since step {step}.{instead}"
            warn_without_raising(
                f"Since step {step} the model has no parameter {listed(lost)}, so the figures of "
                f"that name end there.{instead}"
            )


def _change(before: Tensor | None, now: Tensor) -> Tensor | None:
    if before is None or _layout(before) != _layout(now):
        return None
    return torch.sub(now.detach(), before, out=before)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return hasattr(tensor, "placements"), tensor.shape, tensor.dtype, tensor.device
