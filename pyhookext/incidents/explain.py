"""`hx.explain`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pyhookext import torch_internals
from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.hooks.argument_layout import autocast_dtypes
from pyhookext.hooks.global_hooks import observers_suspended
from pyhookext.hooks.tensors import suffixed_tensors
from pyhookext.incidents.blame import blame
from pyhookext.incidents.model_call import ModelCall, random_state, size_of
from pyhookext.incidents.tracer import Tracer
from pyhookext.record.incident import Incident
from pyhookext.torch_internals.compiler import without_compiling
from pyhookext.wrappers import named_layers, unwrap

# What a monitor's incidents may hold in all. One takes half at most, unless its batch is larger.
MOST_BYTES = 2**28


def explain(model: nn.Module, step: Callable[[], Any]) -> Incident | None:
    """Run `step` op by op, and name the op that made its result or a gradient non-finite.

        print(hx.explain(model, lambda: loss_fn(model(x), y).backward()))

    Returns None if they are finite. Masks and values that go nowhere blame nobody.
    """
    inner = unwrap(model)
    if not callable(step) or isinstance(step, nn.Module):
        raise InvalidTypeError(
            f"Expected a function that runs one step, but found {type_name(step)}. Pass "
            "lambda: loss_fn(model(x), y).backward()."
        )
    tracer = Tracer(model, sys._getframe())
    following = _following_calls(inner, tracer)
    with observers_suspended(), without_compiling(), _on_one_device(model), following, tracer:
        result = step()
    if not tracer.has_run:
        raise InvalidValueError(
            "Expected the function to run the model, but it ran no op at all. Call the model "
            "inside it, as in lambda: loss_fn(model(x), y).backward()."
        )
    for _, tensor in suffixed_tensors(result):
        tracer.require_finite("the result", tensor, but_masks=tensor.dim() > 0)
    tracer.require_finite_gradients()
    tracer.require_finite_updates()
    found = blame(tracer, None)
    return found and with_batch(*found, inner)


def with_batch(incident: Incident, call: ModelCall | None, model: nn.Module) -> Incident:
    if call is None or call.arguments is None:
        return incident
    if (size := size_of(call.tensors)) > MOST_BYTES:
        return incident.noting(f"The batch takes {size / 2**20:,.0f} MiB, too much to keep.")
    inputs = call.inputs(dict(named_layers(model)).get(call.name, model))
    return replace(incident, inputs=inputs, _replay=call.portable(model, MOST_BYTES // 2))


def held_bytes(incident: Incident) -> int:
    return size_of([each for _, each in suffixed_tensors(incident._replay)])


@contextlib.contextmanager
def _following_calls(model: nn.Module, tracer: Tracer) -> Iterator[None]:
    def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch_internals.in_backward():
            return
        with torch_internals.without_dispatch_modes():
            device = next(model.parameters(), torch.empty(0)).device
            call = ModelCall("", random_state(device), torch.is_grad_enabled())
            call.autocast = autocast_dtypes()
            call.keep(args, kwargs)
        tracer.enter_model(call, args, kwargs)

    with contextlib.ExitStack() as hooks:
        # TorchScript takes no hooks, and its ops are traced all the same.
        if not isinstance(model, torch.jit.ScriptModule):
            hooks.enter_context(model.register_forward_pre_hook(enter, with_kwargs=True))
            leave = model.register_forward_hook(lambda _, __, output: tracer.leave_model(output))
            hooks.enter_context(leave)
        yield


@contextlib.contextmanager
def _on_one_device(model: nn.Module) -> Iterator[None]:
    """A trace does not reach the threads of DataParallel's replicas."""
    wrappers = {x: x.device_ids for x in model.modules() if isinstance(x, nn.DataParallel)}
    try:
        for each, devices in wrappers.items():
            each.device_ids = devices[:1]
        yield
    finally:
        for each, devices in wrappers.items():
            each.device_ids = devices
