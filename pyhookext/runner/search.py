"""Finds the script's models, optimizers and scalers as the script uses them.

A model is taken up just before a call, when the script has finished building it.
"""

import functools
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pyhookext.hooks import compiled
from pyhookext.monitor.optimizer_hooks import SKIP, Objection, follow_optimizer
from pyhookext.runner import models
from pyhookext.runner.messages import WORKERS, cause, say, say_failure, shielded
from pyhookext.runner.models import Ids, held_by, trained_by
from pyhookext.runner.options import Options
from pyhookext.runner.records import MOST_MODELS, Records
from pyhookext.runner.scalers import Scalers
from pyhookext.runner.watched import Watched
from pyhookext.torch_internals import (
    in_function_forward,
    in_fx_trace,
    in_plain_forward,
    interception,
)
from pyhookext.torch_internals.call_stack import module_call
from pyhookext.torch_internals.compiler import when_compiler_loads
from pyhookext.torch_internals.interception import Around
from pyhookext.wrappers import unwrap


@dataclass
class _Seen:
    """A module that needs no second look, until it has gradients or there is another optimizer."""

    reference: weakref.ref[nn.Module]
    with_gradients: bool
    watched: Watched | None


class Search:
    def __init__(self, options: Options) -> None:
        self.records, self._options = Records(options), options
        # Whether each optimizer has yet to take a step with the parameters that it has now.
        self._is_new: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._seen: dict[int, _Seen] = {}
        self._refused: set[str] = set()
        self._lock = threading.RLock()
        self._had_optimizer = self._has_compiled = self._is_compiling = self._has_failed = False
        self._is_forked = self._told_of_fork = False

        self._calls = interception.ModuleCalls(shielded(self._before_call, self._fail))
        self._on_compile = shielded(self._before_compiling, self._fail), self._after_compiling
        self._on_update = shielded(self._before_update, self._fail)
        for method in ("add_param_group", "__setstate__"):
            interception.after_method(
                Optimizer, method, shielded(self._optimizer_changed, self._fail)
            )
        Scalers(lambda: [each.steps for each in self._open], self._fail)
        interception.hide_hooks_from_torchscript()
        when_compiler_loads(shielded(self._follow_compiler, self._fail))
        os.register_at_fork(after_in_child=self._leave_to_the_parent)
        self._calls.listen(True)

    def why_none(self) -> str:
        if self._refused or self._has_failed:
            return "The cause is given above."
        if self._had_optimizer:
            return "Its optimizer trains no torch.nn.Module that it calls."
        if self._has_compiled:
            return (
                "It has no optimizer, and calls no module outside compiled code. Compile the "
                "model in place of the function that calls it, or use hx.watch."
            )
        return "It made no optimizer, and called no torch.nn.Module that has parameters."

    def before_update(self, optimizer: Optimizer, first: bool) -> Objection:
        return self._on_update(optimizer) if self._is_new.get(optimizer) else None

    def after_update(self, applied: bool) -> None:
        pass

    def after_scaling(self) -> None:
        pass

    def _leave_to_the_parent(self) -> None:
        self._is_forked = True
        self._calls.listen(False)
        self.records.disown()

    def _fail(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            say_failure(error)

    @property
    def _open(self) -> list[Watched]:
        return [x for x in self.records.watched if not x.closed and x.model() is not None]

    def _listen_if_needed(self) -> None:
        needed = not self.records.any_trained or any(self._is_new.values())
        self._calls.listen(needed or any(each.steps.needs_calls for each in self._open))

    def _optimizer_changed(self, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        if self._is_forked:
            if not self._told_of_fork:
                self._told_of_fork = True
                say(f"a forked process has made an optimizer. {WORKERS}")
            return
        with self._lock:
            if optimizer not in self._is_new:
                if not self._had_optimizer:
                    self._had_optimizer = True
                    compiled.prepare()
                # Already now, since a step that takes a closure begins before its forward pass.
                follow_optimizer(optimizer, self)
            self._is_new[optimizer] = True
            for each in list(self._seen.values()):
                each.with_gradients = False
            self._follow_compiler()
            self._calls.listen(True)

    def _before_call(self, module: nn.Module) -> Around | None:
        seen = self._seen.get(id(module))
        if seen is None or (not seen.with_gradients and _has_gradients()):
            if not self._is_real_call() or interception.is_replica(module):
                return None
            # Some scripts make such a layer or loss anew for each call.
            if not held_by(module) and (module_call(compiled=False) or models.is_helper(module)):
                return None
            with self._lock:
                self._examine(module)
            seen = self._seen.get(id(module))
        watched = seen.watched if seen else None
        if not watched or not watched.steps.needs_calls or module_call(compiled=False):
            return None
        if watched.closed or watched.in_replay or not self._is_real_call():
            return None
        if unwrap(module) is watched.model():
            return Around(
                functools.partial(watched.steps.before_call, None), watched.steps.after_call
            )
        # An activation may well be called twice in a pass.
        before = functools.partial(watched.steps.before_call, id(module))
        return Around(before, lambda: None) if held_by(module) else None

    def _is_real_call(self) -> bool:
        traced = self._is_compiling or torch.compiler.is_exporting() or in_fx_trace()
        return not traced and in_plain_forward() and not self.records.closed

    def _examine(self, module: nn.Module) -> None:
        with_gradients = _has_gradients()
        running, in_forward = models.outermost_running(module)
        self._note(running, with_gradients)
        if not (held := held_by(running)):
            return
        trained = self._trained()
        if with_gradients and any(each & held for each in trained):
            self._follow_optimizers()
            if self._unwatched(held & Ids().union(*trained)):
                self._watch_trained(models.models_in(running, in_forward, trained))
        elif not self.records.any_trained and self._unwatched(held, trained_only=False):
            for name, model in models.called_models(running):
                self._watch(model, name, Ids())
        self._note(running, with_gradients)

    def _note(self, root: nn.Module, with_gradients: bool) -> None:
        owners = {id(x): each for each in self._open for x in each.modules()}
        seen = self._seen
        for module in root.modules():
            reference = weakref.ref(module, functools.partial(seen.pop, id(module)))
            seen[id(module)] = _Seen(reference, with_gradients, owners.get(id(unwrap(module))))

    def _before_update(self, optimizer: Optimizer) -> Objection:
        """Its first step. A model of its own that is not watched yet has shown no call."""
        if self.records.closed:
            return None
        with self._lock:
            following = [each for each in self._open if each.steps.follows(optimizer)]
            self._is_new[optimizer] = False
            self._adopt_for(optimizer)
            self._follow_optimizers()
            if missed := self._unwatched(models.with_gradients(optimizer)):
                self._watch_trained(models.models_of(missed, self._trained()))
            self._listen_if_needed()
            late = [x for x in self._open if x.steps.follows(optimizer) and x not in following]
        objections = [x for each in late if (x := each.steps.before_update(optimizer, True))]
        return min(objections, key=lambda each: each == SKIP, default=None)

    def _adopt_for(self, optimizer: Optimizer) -> None:
        """It was made after the forward pass, which was recorded as if nothing were trained."""
        untrained = [each for each in self._open if not each.steps.is_trained]
        if any(trained_by(optimizer) & each.held() for each in untrained):
            every = Ids().union(*self._trained())
            kept = [each for each in untrained if every & each.held()]
            self.records.drop_untrained(kept)
            self._follow_optimizers(kept)
            for each in kept:
                self._announce(each)

    def _follow_compiler(self) -> None:
        interception.around_compilation(*self._on_compile)

    def _before_compiling(self, _: object) -> None:
        """The calls inside a compiled function cannot be seen, and its hooks must be there now."""
        self._has_compiled = self._is_compiling = True
        if torch.is_grad_enabled() and not torch.compiler.is_exporting() and not module_call(False):
            with self._lock:
                self._follow_optimizers()
                for optimizer in [each for each, is_new in self._is_new.items() if is_new]:
                    if missed := self._unwatched(trained_by(optimizer)):
                        self._watch_trained(models.models_of(missed, self._trained()))

    def _after_compiling(self, _: object) -> None:
        self._is_compiling = False

    def _trained(self) -> list[Ids]:
        return list(map(trained_by, self._is_new))

    def _unwatched(self, parameters: Ids, trained_only: bool = True) -> Ids:
        if self.records.closed or len(self.records.watched) >= MOST_MODELS:
            return Ids()
        known = (x for x in self.records.watched if x.steps.is_trained or not trained_only)
        return parameters.difference(*map(Watched.held, known))

    def _follow_optimizers(self, among: list[Watched] | None = None) -> None:
        for watched in among or [each for each in self._open if each.steps.is_trained]:
            held = watched.held()
            for optimizer in self._is_new:
                if own := trained_by(optimizer) & held:
                    watched.steps.follow(optimizer, own)

    def _watch_trained(self, found: list[tuple[str, nn.Module]]) -> None:
        every = Ids().union(*self._trained())
        for name, model in found:
            if not (own := self._unwatched(held_by(model) & every)):
                continue
            self.records.drop_untrained([])
            if watched := self._watch(model, name, every):
                self._follow_optimizers([watched])
                optimizer = next(each for each in self._is_new if trained_by(each) & own)
                watched.resume_with(optimizer, self._options.first_step)
                self._announce(watched)

    def _watch(self, model: nn.Module, name: str, trained: Ids) -> Watched | None:
        try:
            watched = self.records.add(model, name, trained, bool(self._is_new and not trained))
        except Exception as error:
            message = f"cannot watch {name}. {cause(error)}"
            if message not in self._refused:
                self._refused.add(message)
                say(message)
            return None
        self._note(model, _has_gradients())
        return watched

    def _announce(self, watched: Watched) -> None:
        if watched.log and watched.log.writer.rank == 0:
            say(f"watching {watched.name}. The run goes to {self.records.folder}")


def _has_gradients() -> bool:
    """A reentrant checkpoint turns them off, and makes them later."""
    return torch.is_grad_enabled() or in_function_forward()
