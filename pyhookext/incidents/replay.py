"""Runs a kept call of the model again, and leaves no sign of it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext import torch_internals
from pyhookext.errors import UnsupportedError, type_name
from pyhookext.hooks.tensors import suffixed_tensors
from pyhookext.incidents.blame import blame
from pyhookext.incidents.isolation import ArgumentCopier, device_of, unnoticed, with_stand_ins
from pyhookext.incidents.model_call import (
    ModelCall,
    cloned,
)
from pyhookext.incidents.provenance import Holder
from pyhookext.incidents.tracer import Tracer
from pyhookext.incidents.values import count_nonfinite
from pyhookext.record.incident import Incident
from pyhookext.torch_internals import sharding
from pyhookext.torch_internals.compiler import without_compiling
from pyhookext.wrappers import named_layers


def trace(model: nn.Module, call: ModelCall, step: int) -> Incident | None:
    """Replay `call` forward and backward. None if all stays finite."""
    with isolated(model, call) as (module, args, kwargs):
        tracer = Tracer(model, sys._getframe(), alone=True)
        with tracer:
            tracer.enter_model(call, args, kwargs)
            with call.as_it_ran(device_of(model)):
                output = module(*args, **kwargs)
            tracer.leave_model(output)
            returned = suffixed_tensors(output)
            for suffix, tensor in returned:
                _check_output(tracer, tensor, call.output_gradients.get(suffix, []))
            # The backward pass could only add later origins.
            if not any(not each.link.origin.is_mask for each in tracer.symptoms):
                _backward(
                    tracer, {x: tensor for x, tensor in returned if tensor.requires_grad}, call
                )
        tracer.require_finite_gradients()
    found = blame(tracer, step)
    return found and found[0]


def outputs(
    model: nn.Module, call: ModelCall, names: Container[str], look: Callable[[str, Tensor], None]
) -> None:
    """Replay `call` forward, and show `look` the first tensor that each named layer returns."""

    def hook(name: str, _: nn.Module, __: Any, output: Any) -> None:
        for _suffix, tensor in suffixed_tensors(output)[:1]:
            look(name, tensor)

    with isolated(model, call) as (module, args, kwargs), contextlib.ExitStack() as hooks:
        for name, layer in named_layers(model):
            if name in names:
                hooks.enter_context(layer.register_forward_hook(functools.partial(hook, name)))
        with call.as_it_ran(device_of(model)):
            module(*args, **kwargs)


def failure(error: Exception) -> str:
    kind = "" if isinstance(error, UnsupportedError) else f"{type_name(error)}: "
    return f"The step cannot be replayed: {kind}{str(error).strip().rstrip('.')[:300]}."


def _check_output(tracer: Tracer, tensor: Tensor, gradients: list[Tensor]) -> None:
    """A -inf that the loss makes nothing of is no fault."""
    with torch_internals.without_dispatch_modes():
        matters = not count_nonfinite(tensor).may_be_a_mask or any(map(count_nonfinite, gradients))
    if matters:
        tracer.require_finite("the model's output", tensor, but_masks=tensor.dim() > 0)


def _backward(tracer: Tracer, outputs: dict[str, Tensor], call: ModelCall) -> None:
    """Each output gets the gradient that it got then, which has that of later outputs in it."""
    reached = {x: each for x, each in outputs.items() if x in call.output_gradients}
    with contextlib.ExitStack() as hooks:
        with torch_internals.without_dispatch_modes():
            seeds = [each.new_zeros(()).expand_as(each) for each in reached.values()]
            for suffix, output in reached.items():
                kept = functools.reduce(torch.add, call.output_gradients[suffix]).to(output.device)
                tracer.declare(kept, Holder("output_gradient"))
                hooks.enter_context(output.register_hook(functools.partial(_substitute, kept)))
        if reached:
            torch.autograd.backward(list(reached.values()), seeds)


def _substitute(kept: Tensor, gradient: Tensor) -> Tensor:
    with torch_internals.without_dispatch_modes():
        return gradient if count_nonfinite(gradient) else kept


@contextlib.contextmanager
def isolated(
    model: nn.Module, call: ModelCall
) -> Iterator[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]]:
    """Yields the module and fresh arguments. Whatever they do inside is undone."""
    if call.arguments is None:
        raise UnsupportedError(
            "the model's arguments could not be copied. Inside a compiled function, only tensors "
            "and strings can"
        )
    if sharding.is_distributed(model):
        raise UnsupportedError("the model is spread over several ranks")
    device = device_of(model)
    with unnoticed(device), without_compiling(), with_stand_ins(model):
        copier = ArgumentCopier(lambda x: cloned(x if x.is_cpu else x.to(device)))
        args, kwargs = copier(call.arguments)
        yield dict(named_layers(model))[call.name], args, kwargs
