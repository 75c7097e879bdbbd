"""What happens at the boundary of a step, and how an optimizer or a scaler sets it off."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyhookext.errors import Error, InvalidTypeError, InvalidValueError, Notice, type_name
from pyhookext.hooks.compiled import eagerly
from pyhookext.kernels.streams import is_capturing
from pyhookext.monitor.parameters import Parameters
from pyhookext.monitor.reader import Reader
from pyhookext.monitor.recorder import Recorder
from pyhookext.reports.nonfinite import NonFinite
from pyhookext.reports.sinks import Send

_POLICIES = ("record", "warn", "raise")


class NonFiniteError(Error, FloatingPointError):
    """A step met NaN or infinity, and the optimizer has not applied it."""


def checked_policy(on_nonfinite: str) -> str:
    if on_nonfinite not in _POLICIES:
        raise InvalidValueError(
            f"Expected on_nonfinite to be one of {', '.join(map(repr, _POLICIES))}, "
            f"but found {on_nonfinite!r}."
        )
    return on_nonfinite


def checked_optimizer(optimizer: Any) -> torch.optim.Optimizer | None:
    # Accelerate and Lightning wrap the optimizer, and call the step of the one inside.
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if optimizer is None or isinstance(optimizer, torch.optim.Optimizer):
        return optimizer
    raise InvalidTypeError(
        f"Expected one torch.optim.Optimizer, but found {type_name(optimizer)}. "
        "With several, pass none and call step() after the last of them."
    )


def checked_scaler(scaler: Any) -> torch.amp.GradScaler | None:
    if scaler is None or isinstance(scaler, torch.amp.GradScaler):
        return scaler if scaler is not None and scaler.is_enabled() else None
    raise InvalidTypeError(f"Expected a torch.amp.GradScaler, but found {type_name(scaler)}.")


class Stepper:
    def __init__(
        self,
        recorder: Recorder,
        reader: Reader,
        parameters: Parameters,
        policy: str,
        send: Send | None = None,
    ) -> None:
        self._recorder, self._reader, self._parameters = recorder, reader, parameters
        self._policy, self._send = policy, send
        self._undo: list[Callable[[], None]] = []
        self._automatic = self._updating = self._warned = self._closed = False
        self._step_at_last_scaling = 0

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied model has neither the optimizer nor the sink of the original.
        return Stepper, (self._recorder, self._reader, self._parameters, self._policy)

    def follow(self, optimizer: torch.optim.Optimizer | None) -> None:
        """From now on the optimizer ends the steps. Without one, `step` does."""
        if optimizer is None:
            self.await_manual_step()
            return
        self._automatic = True
        self._undo.append(optimizer.register_step_pre_hook(self._before_step).remove)
        self._undo.append(optimizer.register_step_post_hook(self._after_step).remove)
        if self._recorder.scaler is not None:
            self._undo.append(_ScalerUpdate(self._recorder.scaler, self._after_scaling).remove)

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._closed = True
        self._parameters.cancel_update()

    def step(self) -> None:
        found = None
        if not self._recorder.paused:
            if not self._closed:
                self._record_parameters(None)
                self._parameters.record_update()
            found = self._check()
        self._end_step()
        self.await_manual_step()
        self._react(found)

    def await_manual_step(self) -> None:
        """With no optimizer to say when it begins, an update runs from one step to the next."""
        if not (self._automatic or self._closed or self._recorder.paused):
            self._parameters.begin_update()

    def _before_step(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        positional = len(args) > 1 and callable(args[1])
        closure = args[1] if positional else kwargs.get("closure")
        if closure is None:
            eagerly(self._before_update, optimizer)
            return None

        # The forward and backward passes are still to come.
        def evaluate() -> Any:
            loss = closure()
            eagerly(self._before_update, optimizer)
            return loss

        if positional:
            return (args[0], evaluate, *args[2:]), kwargs
        return args, {**kwargs, "closure": evaluate}

    def _before_update(self, optimizer: Any) -> None:
        # L-BFGS evaluates several times, and a subclass's step may call its parent's.
        if self._updating:
            return
        if not self._recorder.paused:
            self._record_parameters(getattr(optimizer, "grad_scale", None))
            found = self._check()
            if found and self._policy == "raise":
                self._end_step()
            self._react(found)
            self._parameters.begin_update()
        self._updating = True

    def _after_step(self, *_: Any) -> None:
        eagerly(self._after_update)

    def _after_update(self) -> None:
        if self._updating:
            self._updating = False
            self._parameters.record_update()
            self._end_step()

    def _after_scaling(self) -> None:
        """A scaler that finds an overflow never calls the optimizer."""
        skipped = self._recorder.step == self._step_at_last_scaling
        found = self._check() if skipped and not self._recorder.paused else None
        if skipped:
            self._end_step()
        self._step_at_last_scaling = self._recorder.step
        self._react(found)

    def resume_at(self, step: int) -> None:
        self._recorder.set_step(step)
        self._step_at_last_scaling = step
        self._parameters.cancel_update()
        self.await_manual_step()

    def _record_parameters(self, loss_scale: Tensor | None) -> None:
        """Only a fused optimizer gets scaled gradients. A scaler applies none that overflowed."""
        self._parameters.record_values()
        self._parameters.record_gradients(loss_scale, excused=self._recorder.scaler is not None)

    def _check(self) -> NonFinite | None:
        """The one sync of a step, and only where the user asked to be stopped or warned."""
        if self._policy == "record" or self._warned or self._capturing():
            return None
        return self._reader.first_nonfinite(running_step_only=True)

    def _react(self, found: NonFinite | None) -> None:
        if found and self._policy == "raise":
            raise NonFiniteError(
                f"NaN or infinity first appeared in {found}. The monitor's report has the figures; "
                "on_nonfinite='record' lets training go on."
            )
        if found:
            self._warned = True
            warnings.warn(f"NaN or infinity first appeared in {found}.", Notice, stacklevel=2)

    def _end_step(self) -> None:
        if self._send and not (self._recorder.paused or self._closed or self._capturing()):
            self._send(self._recorder.step, self._reader.running_step())
        self._recorder.end_step()

    def _capturing(self) -> bool:
        capturing = any(map(is_capturing, self._recorder.ledgers))
        if capturing:
            message = "to= and on_nonfinite= cannot act inside a CUDA graph. Step outside it."
            warnings.warn(message, Notice, stacklevel=2)
        return capturing


class _ScalerUpdate:
    """Stands in for one scaler's `update`, which has no hooks."""

    def __init__(self, scaler: Any, then: Callable[[], None]) -> None:
        self._scaler, self._earlier = weakref.ref(scaler), vars(scaler).get("update")
        self._then: weakref.WeakMethod[Callable[[], None]] | None = weakref.WeakMethod(then)
        scaler.update = self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        (self._earlier or self._plain())(*args, **kwargs)
        if self._then and (then := self._then()):
            then()

    def __reduce__(self) -> tuple[Any, ...]:
        scaler: Any = self._scaler()
        return functools.partial, (type(scaler).update, scaler)

    def remove(self) -> None:
        self._then, scaler = None, self._scaler()
        if scaler is not None and vars(scaler).get("update") is self:
            del scaler.update
            if self._earlier:
                scaler.update = self._earlier

    def _plain(self) -> Callable[..., None]:
        scaler: Any = self._scaler()
        return functools.partial(type(scaler).update, scaler)
