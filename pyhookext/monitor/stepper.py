"""What happens at the boundary of a step."""

from collections.abc import Callable
from typing import Any

import torch

from pyhookext.errors import notify
from pyhookext.hooks.attachment import Attachment
from pyhookext.kernels.streams import is_capturing
from pyhookext.monitor.audit import Audit
from pyhookext.monitor.guard import Guard, Policy
from pyhookext.monitor.learning_rates import LearningRates
from pyhookext.monitor.model_sink import ModelSink
from pyhookext.monitor.optimizer_hooks import Objection, follow_optimizer, follow_scaler
from pyhookext.monitor.parameter_sites import ParameterSites
from pyhookext.monitor.parameters import Found, Parameters
from pyhookext.monitor.past_spikes import PastSpikes
from pyhookext.monitor.reader import Reader, StepReader
from pyhookext.monitor.recorder import Recorder
from pyhookext.monitor.step_log import StepLog
from pyhookext.reports.sinks import Send


class Stepper:
    def __init__(
        self,
        recorder: Recorder,
        reader: Reader,
        parameters: ParameterSites | Parameters,
        policy: str,
        guard: Guard | None = None,
        model_sink: ModelSink | None = None,
        attachment: Attachment | None = None,
        send: Send | None = None,
    ) -> None:
        if isinstance(parameters, Parameters):  # As version 0.1.0 pickled it.
            guard = (
                None if policy == "record" else Guard(recorder, reader, parameters, Policy(policy))
            )
            parameters = ParameterSites(recorder, parameters)
        # A copied model has neither the optimizer, the sink nor the log of the original.
        self._copied = recorder, reader, parameters, policy, guard, model_sink, attachment
        self._recorder, self._parameters, self._attachment = recorder, parameters, attachment
        self.guard, self._model_sink = guard, model_sink
        self._send, self._step_reader = send, StepReader(recorder, reader)
        self._rates = LearningRates(recorder)
        self.log: StepLog | None = None
        self.audit: Audit | None = None
        self._past_spikes = PastSpikes(recorder, reader)
        self._undo: list[Callable[[], None]] = []
        self._automatic = self._closed = False
        self._step_at_last_scaling = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, self._copied

    def follow(self, optimizer: torch.optim.Optimizer | None) -> None:
        """From now on the optimizer ends the steps. Without one, `step` does."""
        if self.guard:
            self.guard.start(optimizer is not None)
        if optimizer is not None:
            self._automatic = True
            self._undo.append(follow_optimizer(optimizer, self))
            if self._recorder.scaler is not None:
                self._undo.append(follow_scaler(self._recorder.scaler, self))
        self._begin_step()

    def expect_updates(self, audit: Audit) -> None:
        """In place of `follow`, for a caller that tells of the optimizers' updates by itself."""
        self.audit, self._automatic = audit, True
        if self.guard:
            self.guard.start(with_optimizer=True)

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._closed = True
        self._parameters.cancel_update()
        if self._model_sink:
            self._model_sink.backward_end.close()
        if self.guard:
            self.guard.close()
        if self.audit:
            self.audit.close()
        if self.log:
            self.log.close()

    def reset(self) -> None:
        if self.audit:
            self.audit.reset()
        if self.guard:
            self.guard.reset()
        self._step_reader.reset()
        self._past_spikes.reset()
        if self.log:
            self.log.before_reset()

    def finish_events(self) -> None:
        """Waits for what is still on its way from the device."""
        self._past_spikes.finish()
        if self.audit:
            self.audit.finish()

    def resume_at(self, step: int) -> None:
        if self.log:
            self.log.resume_at(step)
        self._recorder.set_step(step)
        self._step_at_last_scaling = step
        self._parameters.cancel_update()
        self._begin_step()

    def step(self) -> None:
        if not self._closed:
            self._record_parameters(None, excused=self._recorder.scaler is not None)
            self._parameters.record_update()
        error = self._check(None, automatic=False)
        self._end_step()
        if isinstance(error, Exception):
            raise error

    def before_update(self, optimizer: torch.optim.Optimizer, first: bool) -> Objection:
        # Only a fused optimizer gets scaled gradients, and it applies none that overflowed.
        scale, fused = getattr(optimizer, "grad_scale", None), hasattr(optimizer, "found_inf")
        self._record_parameters(scale, excused=fused, first=first)
        if first:
            self._rates.record(optimizer)
        if first and self.guard:
            self.guard.checks.updates.before_update()
        error = self._check(optimizer, automatic=True, first=first)
        if first and not error:
            self._parameters.begin_update()
        if self.audit and not error:
            self.audit.before_update(optimizer, first)
        return error

    def after_update(self, applied: bool) -> None:
        if applied:
            self._parameters.record_update()
        self._parameters.cancel_update()
        if self.guard:
            self.guard.after_update(applied)
        if self.audit:
            self.audit.after_update(applied)
        self._end_step()

    def after_scaling(self) -> Objection:
        """A scaler that finds an overflow never calls the optimizer."""
        error = None
        if self._recorder.step == self._step_at_last_scaling:
            error = self._check(None, automatic=True)
            self._end_step()
        self._step_at_last_scaling = self._recorder.step
        return error

    def _record_parameters(
        self, loss_scale: torch.Tensor | None, excused: bool, first: bool = True
    ) -> None:
        if first:
            self._parameters.record_values()
            self._parameters.record_gradients(loss_scale, excused)
        if self.guard:
            again = self.guard.policy.nonfinite in ("raise", "skip")
            self.guard.checks.before_update(loss_scale, excused, again)

    def _check(
        self, optimizer: torch.optim.Optimizer | None, automatic: bool, first: bool = True
    ) -> Objection:
        if self.guard is None or self._closed or self._capturing():
            return None
        return self.guard.check(optimizer, automatic, first)

    def _end_step(self) -> None:
        if self._send and not (self._recorder.paused or self._closed or self._capturing()):
            self._send(self._recorder.step, self._step_reader.read())
        if self.log and not self._capturing():
            self.log.take_step(recorded=not self._recorder.paused)
        self._past_spikes.before_step_ends()
        self._recorder.end_step()
        self._begin_step()

    def _begin_step(self) -> None:
        if self._closed:
            return
        if self._model_sink and (found := self._unclipped_parameters()):
            self._model_sink.backward_end.reset()
            self._model_sink.backward_end.hook_parameters(found)
        if self._recorder.paused:
            return
        if self._attachment:
            self._attachment.follow_model()
        for each in self._model_sink.of_blocks if self._model_sink else ():
            each.follow_model()
        # With no optimizer to say when it begins, an update runs from one step to the next.
        if not self._automatic:
            self._parameters.begin_update()

    def _unclipped_parameters(self) -> Found | None:
        """Those whose gradients must be read in any backward pass, through the output or not."""
        if self.guard and self.guard.checks.missed_backward:
            return self.guard.parameters.find()
        return self._parameters.find("param_grad_unclipped")

    def _capturing(self) -> bool:
        capturing = any(is_capturing(device) for device, _ in self._recorder.tables)
        if capturing:
            message = "to=, log= and the guard cannot act inside a CUDA graph. Step outside it."
            notify(message)
        return capturing
