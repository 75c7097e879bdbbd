"""Takes what the model itself is given and returns, whichever layers were chosen."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from pyhookext import torch_internals
from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.passes import Call, Pass
from pyhookext.hooks.sink import Sink, UnobservableError
from pyhookext.hooks.sites import Site
from pyhookext.kernels.streams import is_capturing
from pyhookext.monitor.backward import BackwardEnd
from pyhookext.monitor.guard import Guard
from pyhookext.monitor.parameter_sites import ParameterSites
from pyhookext.monitor.recorder import Recorder
from pyhookext.record.record import MODEL_INPUT, MODEL_OUTPUT

# From this size, an output that the last layer has just recorded is not read a second time.
_LARGE = 2**16


class ModelSink(Sink):
    # The attachment to the model's repeated blocks, if there is one.
    of_blocks: tuple[Attachment, ...] = ()

    def __init__(self, recorder: Recorder, parameters: ParameterSites, guard: Guard | None) -> None:
        self._recorder, self._guard = recorder, guard
        self._copied = recorder, parameters, guard
        self.routed = guard is not None
        self.backward_end = BackwardEnd(functools.partial(_after_backward, *self._copied))

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelSink, self._copied, {"of_blocks": self.of_blocks}

    @property
    def ats(self) -> tuple[str, ...]:
        unclipped = "param_grad_unclipped" in self._recorder.sites.ats
        return "input", "output", *(["grad_output"] if self._guard or unclipped else [])

    @property
    def paused(self) -> bool:  # type: ignore[override]
        return self._recorder.paused and self._guard is None

    def begin_pass(self, begun: Pass, shard: int) -> None:
        if self._guard and shard == 0 and torch.is_grad_enabled():
            self._guard.begin_pass()

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        (name, at), recorder = site, self._recorder
        if at == "grad_output":
            self.backward_end.expect()
            if self._guard:
                first = None if name else tensor
                self._guard.checks.saw_gradient(first, call, _loss_scale(recorder))
            return
        if at == "input":
            self.backward_end.reset()
            recorder.in_training_pass = False
            recorder.in_training_pass = recorder.is_training()
        if not tensor.is_floating_point():
            return
        training = recorder.is_training()
        own = name, MODEL_INPUT if at == "input" else MODEL_OUTPUT
        if self._guard:
            self._guard.checks.saw(own[1], tensor, call, training)
        if (not recorder.paused or is_capturing(tensor.device)) and not self._is_known(tensor):
            with contextlib.suppress(UnobservableError):
                recorder.add(own, tensor, training, mask=call.mask)
                if at == "output" and not tensor.dim():
                    recorder.recorded[own, tensor.device, training].remarks.add("scalar")

    def _is_known(self, tensor: Tensor) -> bool:
        recorder = self._recorder
        return (
            tensor is recorder.last_tensor()
            and tensor.numel() >= _LARGE
            and torch_internals.version(tensor) == recorder.last_version
        )


def _loss_scale(recorder: Recorder) -> Tensor | None:
    return None if recorder.scaler is None else torch_internals.loss_scale(recorder.scaler)


def _after_backward(recorder: Recorder, parameters: ParameterSites, guard: Guard | None) -> None:
    scale = _loss_scale(recorder)
    if not recorder.suspended:
        parameters.record_unclipped(scale)
        if guard:
            guard.checks.after_backward(scale)
