"""The callables that sit in a module's hook dictionaries."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pyhookext.hooks.tensors import suffixed_arguments, suffixed_tensors

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Listener(Protocol):
    def cross(self, name: str, entering: bool) -> None: ...

    def observe(
        self, name: str, side: str, tensors: list[tuple[str, Tensor]], arguments: Arguments | None
    ) -> None: ...


class ModuleHook:
    """A copy or a pickle of it is inert, so a copied model never writes into the original's store.

    Pickled models name the subclasses, which must therefore keep their names and module.
    """

    def __init__(self, name: str, listener: Listener | None = None) -> None:
        self.name = name
        self.listener = listener

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,)

    def register(self, module: nn.Module) -> RemovableHandle:
        raise NotImplementedError


class InputHook(ModuleHook):
    def register(self, module: nn.Module) -> RemovableHandle:
        return module.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.listener is not None:
            _eager(self.listener.observe)(
                self.name, "input", suffixed_arguments(args, kwargs), None
            )


class OutputHook(ModuleHook):
    def register(self, module: nn.Module) -> RemovableHandle:
        return module.register_forward_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.listener is not None:
            observe = _eager(self.listener.observe)
            observe(self.name, "output", suffixed_tensors(output), (args, kwargs))


class EnterHook(ModuleHook):
    def register(self, module: nn.Module) -> RemovableHandle:
        return module.register_forward_pre_hook(self, prepend=True)

    def __call__(self, module: nn.Module, args: Any) -> None:
        if self.listener is not None:
            _eager(self.listener.cross)(self.name, True)


class LeaveHook(ModuleHook):
    def register(self, module: nn.Module) -> RemovableHandle:
        return module.register_forward_hook(self, always_call=True)

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.listener is not None:
            _eager(self.listener.cross)(self.name, False)


def _eager(function: Any) -> Any:
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
