"""Tells a monitor where its steps end, as optimizers and scalers turn up."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from pyhookext.monitor.audit import Audit
from pyhookext.monitor.guard import IncidentError, Policy
from pyhookext.monitor.monitor import Monitor
from pyhookext.monitor.optimizer_hooks import SKIP, Objection, follow_optimizer, follow_scaler
from pyhookext.runner.messages import say
from pyhookext.runner.models import Ids
from pyhookext.torch_internals.training import running_steps


class Steps:
    """A step ends when each of the model's optimizers has had its turn, or the model runs again.

    Until it has an optimizer, each call of the model is a step.
    """

    def __init__(self, monitor: Monitor, policy: Policy) -> None:
        self._monitor, self._stepper, self._recorder = monitor, monitor._stepper, monitor._recorder
        self.is_trained, self.has_stepped, self._policy = False, False, policy
        # With the model's parameters that each one holds.
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, Ids] = weakref.WeakKeyDictionary()
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._scale = _Scale()
        self._scaler_has_stepped = self._scales_in_graph = False
        self._undo: list[Callable[[], None]] = []
        # The optimizers that have had their turn in this step, and the one whose turn it is.
        self._done: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._running: Optimizer | None = None
        self._inner_steps, self._applied = 0, False
        # What was called from outside during this step, by id. None is the whole model.
        self._called: set[int | None] = set()

    @property
    def needs_calls(self) -> bool:
        return not self.is_trained or len(self._optimizers) > 1

    def follows(self, optimizer: Optimizer) -> bool:
        return optimizer in self._optimizers

    def follow(self, optimizer: Optimizer, parameters: Ids) -> None:
        if optimizer not in self._optimizers:
            self._undo.append(follow_optimizer(optimizer, self))
        self._optimizers[optimizer] = parameters
        if isinstance(optimizer, LBFGS) and SKIP in self._policy:
            say(
                "cannot skip a step of LBFGS, which moves the weights as it goes. It warns instead."
            )
            self._policy = without_skipping(self._policy)
        if self._stepper.guard:
            self._stepper.guard.policy = self._policy
        if not self.is_trained:
            self.is_trained, monitor = True, self._monitor
            self._stepper.expect_updates(
                Audit(self._recorder, monitor._reader, monitor._parameters)
            )

    def loss_scaled(self, scaler: Any, in_graph: bool) -> None:
        """A graph goes on scaling each loss, and never tells again."""
        self._scales_in_graph = in_graph
        self._scale.scaler, self._scale.applies = scaler, True
        self._recorder.scaler = self._scale
        if scaler not in self._scalers:
            self._scalers.add(scaler)
            self._undo.append(follow_scaler(scaler, self))

    def scaler_stepped(self, optimizer: Optimizer) -> None:
        self._scaler_has_stepped |= optimizer in self._optimizers

    def before_call(self, part: int | None) -> Exception | None:
        """Where parts are called in place of the model, a step lasts until one is called again."""
        if self.is_trained:
            return self.end() if self._running is None else None
        again = part is None or not self._called.isdisjoint({None, part})
        error = self.end() if again else None
        self._called.add(part)
        return error

    def after_call(self) -> Exception | None:
        """With gradients, a backward pass may follow."""
        return None if self.is_trained or torch.is_grad_enabled() else self.end()

    def end(self) -> Exception | None:
        """End the step that is open, if one is."""
        if self._done:
            self._done.clear()
            self.has_stepped = True
            applied, self._applied = self._applied, False
            self._stepper.after_update(applied)
        elif self._called and not self.is_trained:
            self._called.clear()
            try:
                self._stepper.step()
            except IncidentError as error:
                return error
        return None

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._running = None

    def before_update(self, optimizer: Optimizer, first: bool) -> Objection:
        running = self._running
        if running is not None and running is not optimizer and running_steps(running):
            self._inner_steps += first  # One optimizer is stepping another, as Lookahead does.
            return None
        if first and optimizer in self._done:
            self.end()
        self._running, self._inner_steps = optimizer, 0
        if self._done:
            # The guard has judged all of the model's gradients in the first optimizer's turn.
            return None if self._applied else SKIP
        return self._stepper.before_update(optimizer, first)

    def after_update(self, applied: bool) -> None:
        if self._inner_steps:
            self._inner_steps -= 1
        elif self._running is not None:
            self._done.add(self._running)
            self._running, self._applied = None, self._applied or applied
            updated = Ids().union(*(self._optimizers[each] for each in self._done))
            # An optimizer whose parameters another has updated belongs to another phase.
            if all(each & updated for each in self._optimizers.values()):
                self.end()

    def after_scaling(self) -> Objection:
        error = None
        # A GAN's scaler is also updated after the other model's turn.
        if self._scaler_has_stepped:
            self.end()
            error = self._stepper.after_scaling()
        self._scale.applies = self._scaler_has_stepped = self._scales_in_graph
        return error


def without_skipping(policy: Policy) -> Policy:
    return Policy(*("warn" if each == SKIP else each for each in policy))


class _Scale:
    """The latest scaler, which counts from `scale()` to `update()`. Other losses may be plain."""

    scaler: Any = None
    applies = False

    def is_enabled(self) -> bool:
        return self.applies

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scaler, name)
