"""The callables that sit in a module's hook dictionaries.

Torch leaves the keyword arguments out for a hook that quantisation has copied to a new layer, or
that another thread is just removing.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from pyhookext.hooks import compiled
from pyhookext.hooks.argument_layout import autocast_dtypes, flatten, unflatten
from pyhookext.hooks.probe import Arguments, Probe
from pyhookext.hooks.sink import CallArguments
from pyhookext.hooks.tensors import Suffixed, suffixed_arguments, suffixed_tensors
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


class ArgumentsHook(InputHook):
    """Runs before the user's own pre-hooks, which a replay of the call runs again."""

    side = "arguments"

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if (listener := self.listener) is None:
            return
        arguments, autocast = (args, kwargs or {}), autocast_dtypes()
        if is_dynamo_compiling():
            tensors: list[Tensor] = []
            names = {device: str(dtype) for device, dtype in autocast.items()}
            mode = flatten((names, torch.is_grad_enabled()), tensors)
            compiled.send(self, f"{mode}\n{flatten(arguments, tensors)}", tensors)
        # Under DDP, Lightning sends a call of its module to `training_step`.
        elif not ("forward" in vars(module) and hasattr(module, "training_step")):
            tensors = [each for _, each in suffixed_arguments(*arguments)]
            given = CallArguments(arguments, tensors, autocast, torch.is_grad_enabled(), False)
            listener.observe_arguments(self.name, given)

    def from_graph(
        self, label: str, tensors: Suffixed, arguments: Arguments | None, call_id: int | None
    ) -> None:
        values = [each for _, each in tensors]
        (names, with_gradients), arguments = (unflatten(x, values) for x in label.split("\n"))
        autocast = {x: getattr(torch, name.removeprefix("torch.")) for x, name in names.items()}
        if self.listener:
            given = CallArguments(arguments, values, autocast, with_gradients, True)
            self.listener.observe_arguments(self.name, given)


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
for _kind in (InputHook, ArgumentsHook, OutputHook, _Boundary):
    never_compile_alone(_kind.__call__)
