"""The private interfaces of modules, optimizers and autograd that a monitor's steps rest on."""

import sys
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

_PARAMETERS, _CHILDREN = attrgetter("_parameters"), attrgetter("_modules")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """With a `None` for each unused slot. Unlike `getattr`, this runs no parametrization."""
    return module._parameters


def slots(modules: list[nn.Module]) -> tuple[list[Any], list[Any]]:
    """The modules' `own_parameters` in a row, and a list that changes when their structure does.

    It runs every step on thousands of modules, so all its loops are those of the interpreter.
    """
    parameters = list(map(_PARAMETERS, modules))
    tensors = list(chain.from_iterable(map(dict.values, parameters)))
    children = chain.from_iterable(map(dict.values, map(_CHILDREN, modules)))
    return tensors, [*chain.from_iterable(parameters), *map(id, tensors), *map(id, children)]


def identities(tensors: Iterable[Tensor | None]) -> list[tuple[int, int]]:
    """Changes when one of the tensors is replaced or written to."""
    return [(id(each), each._version) for each in tensors if each is not None]


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass is over, and DDP and FSDP have done their part."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    # Theirs may be queued after ours, but not after what ours queues.
    queue(lambda: queue(callback))


def running_steps(optimizer: torch.optim.Optimizer) -> int:
    """How many calls of its `step` are on the stack. A subclass's may call its parent's."""
    home, count = torch.optim.Optimizer.profile_hook_step.__code__.co_filename, 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename == home and frame.f_code.co_name == "wrapper":
            count += frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return count
