"""Finds the end of each backward pass, when the gradients are whole and not yet clipped."""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from pyhookext import torch_internals
from pyhookext.monitor.parameters import Found, has_values
from pyhookext.torch_internals.compiler import never_compile_alone
from pyhookext.torch_internals.training import after_backward


class BackwardEnd:
    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback: Callable[[], None] | None = callback
        self._pending = False
        self._hooked: tuple[int, ...] = ()
        self._handles: list[RemovableHandle] = []

    def expect(self, *_: object) -> None:
        """Call inside a backward pass. Those of reentrant checkpoints end with the outer one."""
        if not self._pending and torch_internals.in_backward():
            self._pending = True
            after_backward(self._finish)

    def reset(self) -> None:
        """A backward pass that threw never ends."""
        self._pending = False

    def hook_parameters(self, found: Found) -> None:
        """Also notice the backward passes that do not go through the model's output."""
        trainable = {id(x): x for x in found.holders if x.requires_grad and has_values(x)}
        if tuple(trainable) == self._hooked:
            return
        self._unhook()
        self._hooked, expect = tuple(trainable), weakref.WeakMethod(self.expect)

        def hook(_: Tensor) -> None:
            if method := expect():
                method()

        never_compile_alone(hook)
        leaves = (each for each in trainable.values() if each.is_leaf)
        self._handles = [each.register_post_accumulate_grad_hook(hook) for each in leaves]

    def close(self) -> None:
        self.callback = None
        self._unhook()

    def _unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _finish(self) -> None:
        self._pending = False
        if self.callback:
            with torch_internals.without_dispatch_modes():
                self.callback()


never_compile_alone(BackwardEnd._finish)
