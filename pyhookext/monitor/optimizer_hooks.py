"""Tells monitors when an optimizer or a scaler steps. All monitors of one share its hooks.

If each had its own, the first to stop a step would keep the others from seeing that step at all.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Final, Literal, Protocol, TypeAlias

import torch

from pyhookext.hooks.compiled import eagerly
from pyhookext.torch_internals.training import running_steps

SKIP: Final = "skip"
# What holds a step back: an error to raise, or the wish to go on without the update.
Objection: TypeAlias = Exception | Literal["skip"] | None
# Each parameter group, with a copy from before the step.
_Groups: TypeAlias = list[tuple[dict[str, Any], dict[str, Any]]]


class Listener(Protocol):
    def before_update(self, optimizer: torch.optim.Optimizer, first: bool) -> Objection:
        """The gradients are there. A closure may run again."""

    def after_update(self, applied: bool) -> None: ...

    def after_scaling(self) -> Objection: ...


_by_optimizer: "weakref.WeakKeyDictionary[Any, weakref.ref[_StepHooks]]" = (
    weakref.WeakKeyDictionary()
)


def follow_optimizer(optimizer: torch.optim.Optimizer, listener: Listener) -> Callable[[], None]:
    """Returns a function that undoes it."""
    known = _by_optimizer.get(optimizer)
    hooks = known() if known else None
    if hooks is None or not hooks.listeners:
        hooks = _StepHooks(optimizer)
        _by_optimizer[optimizer] = weakref.ref(hooks)
    hooks.listeners.append(listener)
    return functools.partial(_leave, weakref.ref(hooks), weakref.ref(listener))


def follow_scaler(scaler: Any, listener: Listener) -> Callable[[], None]:
    """Returns a function that undoes it."""
    update = vars(scaler).get("update")
    update = update if isinstance(update, _ScalerUpdate) else _ScalerUpdate(scaler)
    update.listeners.append(weakref.ref(listener))
    return functools.partial(_leave, weakref.ref(update), weakref.ref(listener))


def _leave(owner: Callable[[], Any], listener: Callable[[], Any]) -> None:
    if hooks := owner():
        hooks.remove(listener())


class _StepHooks:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.listeners: list[Listener] = []
        self._depth = self._evaluations = 0
        self._skipping: _SkippedUpdate | None = None
        self._groups: _Groups = []
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]

    def remove(self, listener: Listener) -> None:
        self.listeners.remove(listener)
        if not self.listeners:
            for handle in self._handles:
                handle.remove()

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not eagerly(self._enter, optimizer):
            return None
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

    def _enter(self, optimizer: Any) -> bool:
        """Whether a step begins. One that threw never got to its post hook."""
        if self._depth and running_steps(optimizer) > 1:
            self._depth += 1
            return False
        self._depth, self._evaluations, self._skipping = 1, 0, None
        # Some optimizers count their steps in the group, before they call the closure.
        self._groups = [(group, dict(group)) for group in optimizer.param_groups]
        return True

    def _before_update(self, optimizer: Any) -> None:
        self._evaluations += 1
        listeners, first = list(self.listeners), self._evaluations == 1
        objections = [each.before_update(optimizer, first) for each in listeners]
        if errors := [each for each in objections if isinstance(each, Exception)]:
            self._depth = 0
            for each in listeners:
                each.after_update(applied=False)
            raise errors[0]
        if self._skipping or SKIP in objections:
            self._skipping = _SkippedUpdate(self._groups)

    def _after_step(self, *_: Any) -> None:
        eagerly(self._after_update)

    def _after_update(self) -> None:
        self._depth, was = max(self._depth - 1, 0), self._depth
        if was == 1:
            skipped, self._skipping = self._skipping, None
            if skipped:
                skipped.restore()
            for each in list(self.listeners):
                each.after_update(applied=not skipped)


class _SkippedUpdate:
    """A hook cannot cancel `step()`, but an optimizer leaves alone what has no gradient."""

    def __init__(self, groups: _Groups) -> None:
        self._groups = groups
        self._gradients = [(x, x.grad) for group, _ in groups for x in group["params"]]
        for parameter, _ in self._gradients:
            parameter.grad = None

    def restore(self) -> None:
        for group, before in self._groups:
            group.clear()
            group.update(before)
        for parameter, gradient in reversed(self._gradients):
            parameter.grad = gradient


class _ScalerUpdate:
    """Stands in for one scaler's `update`, which has no hooks."""

    def __init__(self, scaler: Any) -> None:
        # Weak, since a monitor refers to its scaler.
        self.listeners: list[weakref.ref[Listener]] = []
        self._scaler, self._earlier = weakref.ref(scaler), vars(scaler).get("update")
        scaler.update = self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        scaler: Any = self._scaler()
        (self._earlier or functools.partial(type(scaler).update, scaler))(*args, **kwargs)
        objections = [each.after_scaling() for each in self._living()]
        if errors := [each for each in objections if isinstance(each, Exception)]:
            raise errors[0]

    def __reduce__(self) -> tuple[Any, Any]:
        scaler: Any = self._scaler()
        return functools.partial, (type(scaler).update, scaler)

    def remove(self, listener: Listener) -> None:
        self.listeners = [weakref.ref(each) for each in self._living() if each is not listener]
        scaler = self._scaler()
        if not self.listeners and scaler is not None and vars(scaler).get("update") is self:
            del scaler.update
            if self._earlier:
                scaler.update = self._earlier

    def _living(self) -> list[Listener]:
        return [listener for each in self.listeners if (listener := each()) is not None]
