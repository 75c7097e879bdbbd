"""The changes that a load makes besides copying, and the way back from a load that fails."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pyhookext.checkpoints.keys import leaf, parent, visible
from pyhookext.checkpoints.planning import Target
from pyhookext.torch_internals.serialization import EXTRA_STATE, is_dtensor, tensor_slots

Undo = Callable[[], None]


def remember_optimizer(optimizer: Optimizer) -> Undo:
    # Loading replaces these two, and leaves the old ones as they were.
    state, groups = optimizer.state, optimizer.param_groups

    def undo() -> None:
        optimizer.state, optimizer.param_groups = state, groups

    return undo


def remember_model(target: Target) -> Undo:
    """Keeps a copy of the model on the CPU."""
    tensors = {id(tensor): tensor for *_, tensor in tensor_slots(target.model)}.values()
    copies = [
        (
            tensor,
            tensor.detach().clone() if is_dtensor(tensor) else tensor.detach().to("cpu", copy=True),
        )
        for tensor in tensors
        if not (is_lazy(tensor) or tensor.is_meta)
    ]
    modules = {visible(path): module for path, module in target.modules.items()}
    extra_states = {
        parent(key): copy.deepcopy(value)
        for key, value in target.state.items()
        if leaf(key) == EXTRA_STATE
    }

    @torch.no_grad()
    def undo() -> None:
        for tensor, old in copies:
            # Quantization observers resize their buffers as they load.
            (tensor if tensor.shape == old.shape else tensor.resize_(old.shape)).copy_(old)
        for path, value in extra_states.items():
            modules[path].set_extra_state(value)

    return undo


def materialize(
    target: Target, keys: Collection[str], device: torch.device, optimizer: Optimizer | None
) -> Undo:
    """Give memory to the meta tensors among `keys`.

    Unlike `assign=True`, this keeps ties and dtypes, and leaves the other tensors in place.
    """
    made: dict[int, Tensor] = {}
    for old in map(target.state.__getitem__, keys):
        if isinstance(old, Tensor) and old.is_meta and id(old) not in made:
            made[id(old)] = _with_memory(old, device)
    slots = [slot for slot in tensor_slots(target.model) if id(slot[3]) in made] if made else []
    lists = [group["params"] for group in optimizer.param_groups] if optimizer and made else []
    before = [list(parameters) for parameters in lists]
    for _, module, name, old in slots:
        setattr(module, name, made[id(old)])
    for parameters in lists:
        parameters[:] = [made.get(id(each), each) for each in parameters]

    def undo() -> None:
        for _, module, name, old in slots:
            setattr(module, name, old)
        for parameters, old_ones in zip(lists, before, strict=True):
            parameters[:] = old_ones

    return undo


def _with_memory(old: Any, device: torch.device) -> Tensor:
    # Integers include the batch counters that old checkpoints lack.
    make = torch.empty_like if old.is_floating_point() else torch.zeros_like
    new = make(old, device=old.device_mesh.device_type if is_dtensor(old) else device)
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    if not is_dtensor(old):
        vars(new).update(vars(old))
    return new
