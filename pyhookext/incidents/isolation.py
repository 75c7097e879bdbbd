"""Lets a model run and leave no sign of it, for a replay or a comparison."""

import contextlib
import copy
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.hooks.global_hooks import observers_suspended
from pyhookext.incidents.model_call import TensorCopier, cloned, random_state, set_random_state
from pyhookext.torch_internals.tracing import tensor_tables

# Reaches a tensor in a layer in the list of a cache that a module holds.
_DEPTH = 5
_CONTAINERS = dict, list, set
_SCALARS = {bool, int, float, str, type(None)}
# A model only refers to these libraries' objects, and other threads may be at work on them.
_FOREIGN = {"pyhookext", "lightning", "pytorch_lightning", "logging", "threading", "queue", "wandb"}


def device_of(model: nn.Module) -> torch.device:
    tensors = (x for each in (model.parameters(), model.buffers()) for x in each)
    return next(tensors, torch.empty(0)).device


@contextlib.contextmanager
def unnoticed(device: torch.device) -> Iterator[None]:
    """Observers see nothing of what runs inside, and the random generators are set back."""
    with contextlib.ExitStack() as undo, observers_suspended(), torch.inference_mode(False):
        undo.callback(set_random_state, random_state(device), device)
        yield


@contextlib.contextmanager
def with_stand_ins(model: nn.Module) -> Iterator[None]:
    """Buffers are copies inside, and whatever happens to the modules' attributes is undone.

    Each parameter is an alias, so no gradient reaches the real one, its hooks or DDP.
    """
    modules = list(model.modules())
    # The model may reach a parameter by another way than its name.
    gradients = [(each, each.grad) for each in model.parameters() if each.is_leaf]
    contents: dict[int, tuple[Any, Any]] = {}
    for module in modules:
        _remember(vars(module), contents, _DEPTH)
    stand_in = TensorCopier(_stand_in)
    tables = (x for each in modules for x in (vars(each), *tensor_tables(each)))
    originals = [(x, key, y) for x in tables for key, y in x.items() if isinstance(y, Tensor)]
    try:
        for parameter, _ in gradients:
            parameter.grad = None
        for table, key, tensor in originals:
            table[key] = stand_in(tensor)
        yield
    finally:
        for table, key, tensor in originals:  # TorchScript's tables are no dicts.
            table[key] = tensor
        for container, old in contents.values():
            _refill(container, old)
        for parameter, gradient in gradients:
            parameter.grad = gradient


class ArgumentCopier(TensorCopier):
    """Also copies an object such as a cache, since the model may write to it."""

    def convert(self, obj: Any) -> Any:
        result = super().convert(obj)
        if result is not obj or isinstance(obj, Tensor) or not is_plain_object(obj):
            return result
        result = copy.copy(obj)
        self._done[id(obj)] = obj, result
        if result is not obj:
            vars(result).update(self(dict(vars(obj))))
        return result


def is_plain_object(obj: Any) -> bool:
    return hasattr(obj, "__dict__") and not (callable(obj) or isinstance(obj, Tensor | ModuleType))


def _stand_in(tensor: Tensor) -> Tensor:
    if type(tensor) is not nn.Parameter:
        return tensor if isinstance(tensor, nn.Parameter) else cloned(tensor)
    with torch.inference_mode(tensor.is_inference()):
        alias = nn.Parameter(tensor.data, tensor.requires_grad)
    vars(alias).update(vars(tensor))
    return alias


def _remember(obj: Any, contents: dict[int, tuple[Any, Any]], depth: int) -> None:
    if not isinstance(obj, (*_CONTAINERS, tuple)):
        if not is_plain_object(obj) or type(obj).__module__.partition(".")[0] in _FOREIGN:
            return
        obj = vars(obj)
    if id(obj) in contents:
        return
    if not obj:  # As most of a module's tables of hooks are.
        contents[id(obj)] = obj, ()
        return
    is_mapping = isinstance(obj, dict)
    if isinstance(obj, _CONTAINERS):
        contents[id(obj)] = obj, dict(obj) if is_mapping else list(obj)
    for each in (obj.values() if is_mapping else obj) if depth else ():
        if type(each) not in _SCALARS:
            _remember(each, contents, depth - 1)


def _refill(container: Any, old: Any) -> None:
    if not (container or old):
        return
    now, then = ([*x, *x.values()] if isinstance(x, dict) else x for x in (container, old))
    if list(map(id, now)) != list(map(id, then)):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(old)
