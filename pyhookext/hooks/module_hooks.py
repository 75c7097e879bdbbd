"""The callables that sit in a module's hook dictionaries."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from pyhookext import torch_internals
from pyhookext.hooks import compiled
from pyhookext.hooks.probe import Probe
from pyhookext.hooks.tensors import suffixed_arguments, suffixed_tensors
from pyhookext.torch_internals.compiler import never_compile_alone

# While another thread adds or removes a hook, torch may call it without the keyword arguments.
_ABSENT = object()


class ModuleHook(Probe):
    """Pickled models name the subclasses, which must therefore keep their names and module."""

    def register(self, module: nn.Module) -> RemovableHandle:
        raise NotImplementedError


class InputHook(ModuleHook):
    side = "input"

    def register(self, module: nn.Module) -> RemovableHandle:
        return module.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = _ABSENT) -> None:
        if self.listener is None or kwargs is _ABSENT:
            return
        if is_dynamo_compiling():
            compiled.observe(self.listener, self, "", suffixed_arguments(args, kwargs), None)
        else:
            self.listener.observe(self.name, "input", suffixed_arguments(args, kwargs), None)


class OutputHook(ModuleHook):
    side = "output"

    def register(self, module: nn.Module) -> RemovableHandle:
        return module.register_forward_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any = _ABSENT) -> None:
        if self.listener is None or output is _ABSENT:
            return
        tensors = [("", output)] if isinstance(output, Tensor) else suffixed_tensors(output)
        if is_dynamo_compiling():
            compiled.observe(self.listener, self, "", tensors, (args, kwargs))
        else:
            self.listener.observe(self.name, "output", tensors, (args, kwargs))


class _Boundary(ModuleHook):
    def __call__(self, *arguments: Any) -> None:
        if self.listener is None:
            return
        if is_dynamo_compiling():
            compiled.cross(self)
        else:
            self.listener.cross(self.name, self.side)


class EnterHook(_Boundary):
    side = "enter"

    def register(self, module: nn.Module) -> RemovableHandle:
        return module.register_forward_pre_hook(self, prepend=True)


class LeaveHook(_Boundary):
    side = "leave"

    def register(self, module: nn.Module) -> RemovableHandle:
        return torch_internals.register_always_called(module, self)


# A compiled module's own hooks run outside its graph. Each would otherwise become a graph.
for _kind in (InputHook, OutputHook, _Boundary):
    never_compile_alone(_kind.__call__)
