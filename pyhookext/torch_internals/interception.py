"""Tells of module calls, compilations and scripting anywhere in the process."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from pyhookext.errors import leave_out_this_frame
from pyhookext.torch_internals.compiler import never_compile_alone


class Around(NamedTuple):
    """What to do before and after one call. An error that either returns is raised."""

    before: Callable[[], Exception | None]
    after: Callable[[], Exception | None]


class ModuleCalls:
    """Stands in for `nn.Module.__call__`, and calls back when that is looked up on a module.

    Torch's global pre-hook comes too late to add hooks for that very call, and makes
    torch.compile warn. A descriptor also leaves no frame of ours in a traceback.
    """

    def __init__(self, callback: Callable[[nn.Module], Around | None]) -> None:
        self._callback, self._call = callback, nn.Module.__call__

    def listen(self, on: bool) -> None:
        # Somebody else's replacement, such as torch.fx's, must stay.
        if vars(nn.Module)["__call__"] is (self._call if on else self):
            nn.Module.__call__ = self if on else self._call  # type: ignore[assignment]

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self._call
        call = self._call.__get__(module, owner)
        # The compiler looks the method up without calling it.
        if sys._getframe(1).f_code.co_name != "_initialize" and (around := self._callback(module)):
            # Others, such as `generate`, look it up once and call it often.
            return functools.partial(_call_within, around, call)
        return call


def _call_within(around: Around, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return call(*args, **kwargs)
    if objection := around.before():
        raise objection
    try:
        result = call(*args, **kwargs)
    except BaseException as error:
        leave_out_this_frame(error)
        raise
    if objection := around.after():
        raise objection
    return result


never_compile_alone(ModuleCalls.__get__)


def after_method(
    owner: type,
    name: str,
    callback: Callable[..., None],
    when_traced: Callable[[], None] | None = None,
) -> None:
    """Call back with the method's arguments, each time that it returns in eager code."""
    method = getattr(owner, name)
    never_compile_alone(callback)

    def note_trace() -> None:
        if when_traced:
            when_traced()

    # As `assume_constant_result` does, which imports the compiler. It runs while it is traced.
    note_trace._dynamo_marked_constant = True  # type: ignore[attr-defined]

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            note_trace()
            return method(*args, **kwargs)
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            leave_out_this_frame(error)
            raise
        callback(*args, **kwargs)
        return result

    setattr(owner, name, wrapper)


def around_compilation(start: Callable[[Any], None], end: Callable[[Any], None]) -> None:
    """May be repeated, and has to be: `torch.compiler.reset` forgets them."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo and start not in dynamo.callback_handler.start_callbacks:
        never_compile_alone(start)
        never_compile_alone(end)
        dynamo.on_compile_start(start)
        dynamo.on_compile_end(end)


def hide_hooks_from_torchscript() -> None:
    """It would refuse the model. The scripted model shares the weights, and is not observed."""
    home: Any = torch.jit._recursive
    create = home.create_script_module

    @functools.wraps(create)
    def create_without_our_hooks(nn_module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _without_our_hooks(nn_module):
            return create(nn_module, *args, **kwargs)

    home.create_script_module = create_without_our_hooks


@contextlib.contextmanager
def _without_our_hooks(model: nn.Module) -> Iterator[None]:
    modules = model.modules() if has_child_table(model) else ()
    names = "_forward_pre_hooks", "_forward_hooks"
    tables = [(x, name, x[name]) for x in map(vars, modules) for name in names if x.get(name)]
    try:
        for attributes, name, table in tables:
            attributes[name] = copy.copy(table)  # A copy leaves ours out.
        yield
    finally:
        for attributes, name, table in tables:
            attributes[name] = table


def has_child_table(module: object) -> bool:
    return "_modules" in vars(module)


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def first_proposal(key: str, value: str) -> str:
    """The value of the first rank to get here. No rank waits for another."""
    store = torch.distributed.distributed_c10d._get_default_store()
    return store.compare_set(key, "", value).decode()
