"""What the process needs while any attachment is open. The last one to close undoes it."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import nn

from pyhookext.hooks import compiled, passes
from pyhookext.hooks.layer_hooks import LayerHooks
from pyhookext.torch_internals.compiler import never_compile_alone

_lock = threading.RLock()
# Replaced and never changed, so that any thread can go through it.
_open: list[weakref.ref[LayerHooks]] = []
_undo: list[Callable[[], None]] = []


def acquire(user: LayerHooks) -> None:
    global _open  # noqa: PLW0603
    with _lock:
        _open = [*(each for each in _open if each()), weakref.ref(user)]
        installers = _listen_for_assignments, passes.intercept_data_parallel, compiled.prepare
        for install in installers[len(_undo) :]:  # An interrupt may have left some undone.
            _undo.append(install())


def release(user: LayerHooks) -> None:
    global _open  # noqa: PLW0603
    with _lock:
        _open = [each for each in _open if each() not in (user, None)]
        while _undo and not _open:
            _undo.pop()()


@contextlib.contextmanager
def observers_suspended() -> Iterator[None]:
    """No observer in the process sees the passes that begin inside, such as those of a replay."""
    listeners = [x for each in _open if (user := each()) and (x := user.listener())]
    running = [each for each in listeners if not each.suspended]
    try:
        for each in running:
            each.suspended = True
        yield
    finally:
        for each in running:
            each.suspended = False


def _listen_for_assignments() -> Callable[[], None]:
    return nn.modules.module.register_module_module_registration_hook(_child_assigned).remove


def _child_assigned(parent: nn.Module, attribute: str, child: nn.Module | None) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    for reference in _open:
        if user := reference():
            user.child_assigned(parent, attribute, child)


never_compile_alone(_child_assigned)
