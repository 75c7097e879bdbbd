"""Runs a kept call of the model again, and leaves no sign of it."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext import torch_internals
from pyhookext.errors import UnsupportedError, type_name
from pyhookext.hooks.global_hooks import observers_suspended
from pyhookext.hooks.tensors import suffixed_tensors
from pyhookext.incidents.blame import blame
from pyhookext.incidents.model_call import (
    ModelCall,
    TensorCopier,
    cloned,
    random_state,
    set_random_state,
)
from pyhookext.incidents.provenance import Holder
from pyhookext.incidents.tracer import Tracer
from pyhookext.incidents.values import count_nonfinite
from pyhookext.record.incident import Incident
from pyhookext.torch_internals import sharding
from pyhookext.torch_internals.compiler import without_compiling
from pyhookext.torch_internals.tracing import tensor_tables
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
    """Yields the module and fresh arguments. Whatever they do inside is undone.

    Each parameter is an alias, so no gradient reaches the real one, its hooks or DDP.
    """
    if call.arguments is None:
        raise UnsupportedError(
            "inside a compiled function, only tensors and strings are kept of the model's arguments"
        )
    if sharding.is_distributed(model):
        raise UnsupportedError("the model is spread over several ranks")
    device, modules = device_of(model), list(model.modules())
    with contextlib.ExitStack() as undo:
        undo.callback(set_random_state, random_state(device), device)
        for context in (observers_suspended(), without_compiling(), torch.inference_mode(False)):
            undo.enter_context(context)
        # The model may reach a parameter by another way than its name.
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        stand_in = TensorCopier(_stand_in)
        for module in modules:
            own = vars(module)
            for container in (own, *(x for x in own.values() if isinstance(x, dict | list | set))):
                undo.callback(_refill, container, _contents(container))
            for table in (own, *tensor_tables(module)):
                table.update({key: stand_in(x) for key, x in table.items() if torch.is_tensor(x)})
        args, kwargs = _Arguments(lambda x: cloned(x if x.is_cpu else x.to(device)))(call.arguments)
        yield dict(named_layers(model))[call.name], args, kwargs


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def _stand_in(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        alias = nn.Parameter(tensor.data, tensor.requires_grad)
        vars(alias).update(vars(tensor))
        return alias if type(tensor) is nn.Parameter else tensor
    return cloned(tensor)


def _contents(container: Any) -> list[Any]:
    """A copy of a table of hooks would leave ours out."""
    return list(container.items() if isinstance(container, dict) else container)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(dict(contents))
    else:
        (container.extend if isinstance(container, list) else container.update)(contents)


class _Arguments(TensorCopier):
    """An object such as a cache was kept as it is, and the model may write to it."""

    def convert(self, obj: Any) -> Any:
        result = super().convert(obj)
        if result is not obj or callable(obj) or not hasattr(obj, "__dict__"):
            return result
        result = copy.copy(obj)
        self._done[id(obj)] = obj, result
        if result is not obj:
            vars(result).update(self(dict(vars(obj))))
        return result
