"""The changes that a load makes besides copying, and the way back from a load that fails."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pyhookext.checkpoints.matching.keys import leaf
from pyhookext.checkpoints.matching.target import Target
from pyhookext.torch_internals.serialization import EXTRA_STATE, is_dtensor, tensor_slots


def remember_model(target: Target) -> Callable[[], None]:
    """Keeps a copy of the model on the CPU."""
    tensors = {id(tensor): tensor for *_, tensor in tensor_slots(target.model)}.values()
    copies = [
        (each, each.detach().to(each.device if is_dtensor(each) else "cpu", copy=True))
        for each in tensors
        if not (is_lazy(each) or each.is_meta)
    ]
    extra_states = copy.deepcopy({k: v for k, v in target.state.items() if leaf(k) == EXTRA_STATE})

    @torch.no_grad()
    def undo() -> None:
        for tensor, old in copies:
            # Quantization observers resize their buffers as they load.
            (tensor if tensor.shape == old.shape else tensor.resize_(old.shape)).copy_(old)
        for key, value in extra_states.items():
            target.owner(key).set_extra_state(value)

    return undo


class MetaAllocation:
    """Gives memory to the meta tensors among `keys`.

    Unlike `assign=True`, this keeps ties and dtypes, and leaves the other tensors in place.
    """

    def __init__(
        self, target: Target, keys: Iterable[str], device: torch.device, optimizer: Optimizer | None
    ) -> None:
        self._target, self._optimizer = target, optimizer
        self._made: dict[int, tuple[Tensor, Tensor]] = {}
        for old in map(target.state.__getitem__, keys):
            if isinstance(old, Tensor) and old.is_meta and id(old) not in self._made:
                self._made[id(old)] = old, _with_memory(old, device)
        self._replace({id(old): new for old, new in self._made.values()})

    def undo(self, but_for: Iterable[str] = ()) -> None:
        kept = {id(self._target.state[key]) for key in but_for} if self._made else set()
        self._replace({id(new): old for old, new in self._made.values() if id(old) not in kept})

    def _replace(self, others: dict[int, Tensor]) -> None:
        if not others:
            return
        for _, module, name, tensor in list(tensor_slots(self._target.model)):
            if id(tensor) in others:
                setattr(module, name, others[id(tensor)])
        for group in self._optimizer.param_groups if self._optimizer else ():
            group["params"][:] = [others.get(id(each), each) for each in group["params"]]


def _with_memory(old: Any, device: torch.device) -> Tensor:
    # Integers include the batch counters that old checkpoints lack.
    make = torch.empty_like if old.is_floating_point() else torch.zeros_like
    new = make(old, device=old.device_mesh.device_type if is_dtensor(old) else device)
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    if not is_dtensor(old):
        vars(new).update(vars(old))
    return new
