"""A model, as a place to load into, and the way back from a load that fails."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pyhookext.checkpoints.matching.keys import ancestors, leaf, parent, visible
from pyhookext.torch_internals import serialization as internals
from pyhookext.wrappers import join, unwrap, wrapped_attribute


class Target:
    def __init__(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        self.model, self._optimizer = model, optimizer
        self.state: dict[str, Any] = model.state_dict(keep_vars=True)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        # By their paths as keys spell them. Of a hidden wrapper and its module, the module stays.
        self.owners: dict[str, Any] = {visible(path): each for path, each in self.modules.items()}
        self.adapting = {visible(p) for p, m in self.modules.items() if internals.adapts_on_load(m)}
        # The path of the model inside its wrappers.
        self.root = next(path for path, each in self.owners.items() if each is unwrap(model))
        self._allocated: dict[int, tuple[Tensor, Tensor]] = {}

    def may_adapt(self, key: str) -> bool:
        """Whether the model's own load code has a say about `key`."""
        return bool(self.adapting) and not self.adapting.isdisjoint(ancestors(key))

    def is_offloaded(self, key: str) -> bool:
        """Accelerate leaves a meta tensor here, and fills it from its own copy for each call."""
        return getattr(self.state[key], "is_meta", False) and any(
            hasattr(self.owners.get(path), "_hf_hook") for path in ancestors(key)
        )

    def with_plain_tensors(self, keys: Iterable[str]) -> dict[str, Any]:
        """TorchScript does not tell weights from a module's other tensors."""
        names = set(map(leaf, keys))
        loose = (
            join(path, name)
            for path, module in self.owners.items()
            for name in (() if wrapped_attribute(module) else names)
            if not hasattr(type(module), name) and isinstance(getattr(module, name, None), Tensor)
        )
        return {**dict.fromkeys(loose), **self.state}

    def snapshot(self) -> Callable[[], None]:
        """Copies the model to the CPU, and returns a function that puts the copy back."""
        copies = [
            (
                each,
                each.detach().to(each.device if internals.is_dtensor(each) else "cpu", copy=True),
            )
            for each in (*self.model.parameters(), *self.model.buffers())
            if not (is_lazy(each) or each.is_meta)
        ]
        extra = {
            k: copy.deepcopy(v) for k, v in self.state.items() if leaf(k) == internals.EXTRA_STATE
        }

        @torch.no_grad()
        def restore() -> None:
            for tensor, old in copies:
                # Quantization observers resize their buffers as they load.
                (tensor if tensor.shape == old.shape else tensor.resize_(old.shape)).copy_(old)
            for key, value in extra.items():
                self.owners[parent(key)].set_extra_state(value)

        return restore

    def allocate(self, keys: Iterable[str], device: torch.device) -> None:
        """Gives memory to meta tensors. Unlike `assign=True`, this keeps ties and dtypes."""
        for old in map(self.state.__getitem__, keys):
            if getattr(old, "is_meta", False) and id(old) not in self._allocated:
                is_sharded = internals.is_dtensor(old)
                # Integers include the batch counters that old checkpoints lack.
                make = torch.empty_like if old.is_floating_point() else torch.zeros_like
                new = make(old, device=old.device_mesh.device_type if is_sharded else device)
                new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                vars(new).update({} if is_sharded else vars(old))
                self._allocated[id(old)] = old, new
        self._replace({id(old): new for old, new in self._allocated.values()})

    def deallocate(self, but_for: Iterable[str] = ()) -> None:
        kept = {id(self.state[key]) for key in but_for} if self._allocated else set()
        self._replace(
            {id(new): old for old, new in self._allocated.values() if id(old) not in kept}
        )

    def _replace(self, others: dict[int, Tensor]) -> None:
        for _, module, name, tensor in list(internals.tensor_slots(self.model)) if others else ():
            if id(tensor) in others:
                setattr(module, name, others[id(tensor)])
        for group in self._optimizer.param_groups if others and self._optimizer else ():
            group["params"][:] = [others.get(id(each), each) for each in group["params"]]
