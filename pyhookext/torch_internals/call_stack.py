"""What torch tells only through the Python stack."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.autograd.function import BackwardCFunction


def function_nodes() -> Iterator[Any]:
    """The nodes of the custom Functions whose forward is running, innermost first.

    Autograd has no accessor for them, but each is a `ctx` argument.
    """
    for frame in _callers():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, BackwardCFunction):
                yield first


def in_parallel_apply() -> bool:
    return any(_is_in(frame, "torch.nn.parallel.parallel_apply") for frame in _callers())


def module_call(compiled: bool) -> FrameType | None:
    """A frame that runs for as long as the module whose hook is being called."""
    if compiled:
        entries = [frame for frame in _callers() if _is_in(frame, "torch._dynamo.eval_frame")]
        return entries[-1] if entries else None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame


def is_running(wanted: FrameType) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is wanted


def _is_in(frame: FrameType, module: str) -> bool:
    return frame.f_globals.get("__name__") == module


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
