"""The callables that sit in a module's hook dictionaries.

Torch leaves the keyword arguments out for a hook that quantisation has copied to a new layer, or
that another thread is just removing.
"""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from pyhookext.hooks import compiled
from pyhookext.hooks.probe import Probe
from pyhookext.hooks.tensors import suffixed_arguments, suffixed_tensors
from pyhookext.torch_internals import hook_tables
from pyhookext.torch_internals.compiler import never_compile_alone

_ABSENT = object()


class ModuleHook(Probe):
    """Pickled models name the subclasses, which must therefore keep their names and module."""

    @staticmethod
    def slot(module: nn.Module) -> RemovableHandle:
        """The tables of `module` that this kind of hook goes into."""
        raise NotImplementedError

    @property
    def __name__(self) -> str:
        # The first thing that torch.jit.script asks of a hook.
        raise AttributeError(
            "TorchScript cannot compile pyhookext's hooks. Script copy.deepcopy(model), which has "
            "none, or close the observer first."
        )


class InputHook(ModuleHook):
    side = "input"

    @staticmethod
    def slot(module: nn.Module) -> RemovableHandle:
        return hook_tables.pre_hook_slot(module, with_kwargs=True)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if (listener := self.listener) is None:
            return
        tensors = suffixed_arguments(args, kwargs or {})
        if is_dynamo_compiling():
            compiled.observe(listener, self, "", tensors, None)
        else:
            listener.observe(self.name, "input", tensors, None)


class OutputHook(ModuleHook):
    side = "output"

    @staticmethod
    def slot(module: nn.Module) -> RemovableHandle:
        return hook_tables.post_hook_slot(module, with_kwargs=True, always=False)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any = _ABSENT) -> None:
        if (listener := self.listener) is None:
            return
        if output is _ABSENT:
            kwargs, output = {}, kwargs
        if is_dynamo_compiling():
            compiled.observe(listener, self, "", suffixed_tensors(output), (args, kwargs))
        elif type(output) is Tensor:
            listener.observe_output(self.site, output, (args, kwargs))
        else:
            listener.observe(self.name, "output", suffixed_tensors(output), (args, kwargs))


class _Boundary(ModuleHook):
    def __call__(self, *arguments: Any) -> None:
        if (listener := self.listener) is None:
            return
        if is_dynamo_compiling():
            compiled.cross(self)
        else:
            listener.cross(self.name, self.side, False)


class EnterHook(_Boundary):
    side = "enter"

    @staticmethod
    def slot(module: nn.Module) -> RemovableHandle:
        return hook_tables.pre_hook_slot(module, with_kwargs=False)


class LeaveHook(_Boundary):
    side = "leave"

    @staticmethod
    def slot(module: nn.Module) -> RemovableHandle:
        return hook_tables.post_hook_slot(module, with_kwargs=False, always=True)


# A compiled module's own hooks run outside its graph. Each would otherwise become a graph.
for _kind in (InputHook, OutputHook, _Boundary):
    never_compile_alone(_kind.__call__)
