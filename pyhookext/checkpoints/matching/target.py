"""A model, as a place to load into."""

from typing import Any

from torch import Tensor, nn

from pyhookext.checkpoints.matching.candidates import Weights
from pyhookext.checkpoints.matching.keys import ancestors, leaf, parent, visible
from pyhookext.torch_internals.serialization import adapts_on_load
from pyhookext.wrappers import join, unwrap, wrapped_attribute


class Target:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.state: dict[str, Any] = model.state_dict(keep_vars=True)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        # By their paths as keys spell them. Of a hidden wrapper and its module, the module stays.
        self._owners = {visible(path): module for path, module in self.modules.items()}
        self.adapting = {visible(path) for path, m in self.modules.items() if adapts_on_load(m)}
        # The path of the model inside its wrappers.
        self.root = next(path for path, each in self._owners.items() if each is unwrap(model))

    def owner(self, key: str) -> Any:
        return self._owners.get(parent(key))

    def may_adapt(self, key: str) -> bool:
        """Whether the model's own load code has a say about `key`."""
        return bool(self.adapting) and not self.adapting.isdisjoint(ancestors(key))

    def is_offloaded(self, key: str) -> bool:
        """Accelerate leaves a meta tensor here, and fills it from its own copy for each call."""
        return getattr(self.state[key], "is_meta", False) and any(
            hasattr(self._owners.get(path), "_hf_hook") for path in ancestors(key)
        )

    def keys_for(self, weights: Weights) -> dict[str, Any]:
        if weights.origin != "torchscript":
            return self.state
        # TorchScript does not tell weights from a module's other tensors.
        names = set(map(leaf, weights.state))
        loose = (
            join(path, name)
            for path, module in self._owners.items()
            for name in (() if wrapped_attribute(module) else names)
            if not hasattr(type(module), name) and isinstance(getattr(module, name, None), Tensor)
        )
        return {**dict.fromkeys(loose), **self.state}
