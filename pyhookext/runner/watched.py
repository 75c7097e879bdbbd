"""One model of the script, and its monitor."""

import contextlib
import threading
import weakref
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pyhookext.hooks.selection import Layers, select
from pyhookext.monitor.block_outputs import repeated_blocks
from pyhookext.monitor.guard import Policy
from pyhookext.monitor.model_sink import ModelSink
from pyhookext.monitor.watch import watch
from pyhookext.runner.messages import cause, say, shielded
from pyhookext.runner.models import Ids, held_by, helpers_in
from pyhookext.runner.options import Options
from pyhookext.runner.steps import Steps, without_skipping
from pyhookext.wrappers import named_layers, unwrap

PAGE = "report.html"
# The findings need a history, should the log fail. The log itself needs none.
_HISTORY = 100
_ENTRIES_OF_SINKS = ("record", "record_arguments", "record_recomputed", "begin_pass")
_ENTRIES_OF_STEPS = (
    "before_call",
    "after_call",
    "before_update",
    "after_update",
    "after_scaling",
    "end",
)


class Watched:
    """It refers to the model only weakly. After a failure of ours, it closes."""

    def __init__(
        self, model: nn.Module, name: str, trained: Ids, options: Options, folder: Path | None
    ) -> None:
        self.name, self.model, self.closed = name, weakref.ref(unwrap(model)), False
        self._closing = threading.Lock()
        chosen: dict[str, Any] = {"at": options.at} if options.at else {}
        policy = Policy(options.on_nonfinite, options.on_spike)
        # Until there is an optimizer, there is no update to skip.
        at_first: Any = without_skipping(policy)
        self.monitor = watch(
            model,
            _layers(model, name, trained, options.layers),
            every=options.every,
            history=_HISTORY,
            log=folder,
            on_nonfinite=at_first.nonfinite,
            on_spike=at_first.spike,
            explain=options.explain,
            **chosen,
        )
        self._stepper = self.monitor._stepper
        self.log, self.steps = self._stepper.log, Steps(self.monitor, policy)
        if self.log:
            self.log.to_resume = "pass --first-step" if trained else ""
        self._shield(self.steps, _ENTRIES_OF_STEPS)
        sinks = [each.sink for each in (self.monitor._attachment, *self.monitor._of_model)]
        if (guard := self._stepper.guard) and guard.calls:
            sinks.append(guard.calls._sink)
        for each in sinks:
            self._shield(each, _ENTRIES_OF_SINKS)
            if isinstance(each, ModelSink):
                self._shield(each.backward_end, ["callback"])

    @property
    def in_replay(self) -> bool:
        return self.monitor._attachment.suspended

    def modules(self) -> list[nn.Module]:
        return [] if (model := self.model()) is None else list(model.modules())

    def held(self) -> Ids:
        return Ids() if (model := self.model()) is None else held_by(model)

    def resume_with(self, optimizer: Optimizer, first_step: int | None) -> None:
        """Count on from the steps that a loaded optimizer has taken."""
        if first_step is None:
            counts = (x.get("step") for x in optimizer.state.values() if isinstance(x, dict))
            first_step = int(next((each for each in counts if each is not None), 0))
        if first_step:
            self._stepper.resume_at(first_step)

    def move(self, folder: Path) -> None:
        """Takes the log along, and what lies beside it."""
        assert self.log
        before = self.log.folder
        self.log.move(folder)
        if self._stepper.guard:
            self._stepper.guard.incidents.folder = folder
        for name in (PAGE, "incidents"):
            with contextlib.suppress(OSError):
                (before / name).rename(folder / name)

    def close(self) -> None:
        if self._closing.acquire(blocking=False):
            self.closed = True
            self.steps.close()
            self.monitor.close()

    def _shield(self, owner: object, methods: Any) -> None:
        for name in methods:
            setattr(owner, name, shielded(getattr(owner, name), self._fail))

    def _fail(self, error: Exception) -> None:
        if not self.closed:
            say(f"stops watching {self.name}, and the script goes on unguarded. {cause(error)}")
            shielded(self.close)()


def _layers(model: nn.Module, name: str, trained: Ids, words: list[str] | None) -> Layers:
    named = dict(named_layers(model))
    if words:
        return _matches(named, name, words)
    if not trained or not (helpers := tuple(f"{x}." for x in helpers_in(model, trained))):
        return None
    layers = select(named, None)
    every = [*layers, *repeated_blocks(named, layers)]
    return [each for each in every if not f"{each}.".startswith(helpers)]


def _matches(named: dict[str, nn.Module], name: str, words: list[str]) -> Layers:
    """A word may be meant for another of the script's models."""
    classes = {x.__name__: x for each in named.values() for x in type(each).__mro__[:-1]}
    found = []
    for word in words:
        selector: Any = word if word in named else classes.get(word, word)
        try:
            select(named, selector)
            found.append(selector)
        except ValueError as error:
            say(f"--layers in {name}: {error}")
    if not found:
        say(f"watches every layer of {name} instead.")
    return found or None
