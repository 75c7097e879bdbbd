"""One of the two models with its input, and the ways to run it."""

import contextlib
import functools
import numbers
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.comparison.dataflow import Dataflow, Overwritten
from pyhookext.comparison.recast import Recast, Recipe, weights_of
from pyhookext.comparison.trace import Key, Value
from pyhookext.devices.containers import items
from pyhookext.errors import InvalidValueError, UnsupportedError
from pyhookext.hooks.tensors import Suffixed, suffixed_arguments, suffixed_tensors
from pyhookext.incidents.isolation import ArgumentCopier, device_of, is_plain_object, with_stand_ins
from pyhookext.incidents.model_call import TensorCopier
from pyhookext.torch_internals import in_backward
from pyhookext.torch_internals.compiler import without_compiling
from pyhookext.torch_internals.modes import without_modes
from pyhookext.torch_internals.sharding import is_distributed
from pyhookext.torch_internals.tracing import tensor_tables
from pyhookext.wrappers import named_layers, unwrap

# Sees each tensor at a boundary, and may return one to take its place. A traced run describes it.
Visit = Callable[[Key, Tensor, Value | None], Tensor | None]
Results = dict[Key, Tensor]

_OBJECT_DEPTH = 6


class ModelRunner:
    def __init__(self, role: str, model: nn.Module, inputs: Any) -> None:
        self.role, self.model = role, unwrap(model)
        # DDP's own forward pass would wait for the other ranks.
        is_ddp = any(isinstance(x, nn.parallel.DistributedDataParallel) for x in model.modules())
        self.as_called = self.model if is_ddp else model
        _check(role, self.model)
        self.modules = dict(named_layers(model))
        self.device = device_of(self.model)
        self.dtype = next((each.dtype for each in weights_of(self.model).values()), None)
        # How it runs unless a run says otherwise, and which weights are then rounded first.
        self.recipe: Recipe | None = None
        self.roundings: Mapping[str, torch.dtype] = {}
        if isinstance(inputs, Mapping):
            self._arguments: tuple[Any, ...] = (), dict(inputs)
        else:
            self._arguments = inputs if type(inputs) is tuple else (inputs,), {}
        self._overwritten: Overwritten = {}
        self.ops_in_float32: set[str] = set()
        # The modules that draw random numbers.
        self.drawing: list[str] = []

    def trace(self, visit: Visit) -> Dataflow:
        """The first run must be one of these, which notes the weights that the model overwrites."""
        flow = Dataflow(self._overwritten)
        self.run(visit, flow=flow)
        self.drawing = list(flow.drawing)
        return flow

    def run(
        self,
        visit: Visit,
        recipe: Recipe | None = None,
        *,
        flow: Dataflow | None = None,
        backward: Callable[[Results], None] | None = None,
    ) -> None:
        recipe = recipe or self.recipe
        with self._prepared(recipe, bool(backward)) as (args, kwargs), without_compiling():
            boundaries = _Boundaries(visit, flow, is_recast=recipe is not None)
            boundaries.attach(self.modules)
            with self._recast(recipe, bool(backward)), flow or contextlib.nullcontext():
                entered = boundaries.enter("", self.model, args, kwargs)
                results = boundaries.finish(self.model(*entered[0], **entered[1]))
                if backward:
                    backward(results)

    def results(
        self, recipe: Recipe | None = None, backward: Callable[[Results], None] | None = None
    ) -> Results:
        """With no hooks. Unless recast, it runs as users call it: compiled, or in parallel."""
        recipe = recipe or self.recipe
        model = self.model if recipe else self.as_called
        with (
            self._prepared(recipe, bool(backward)) as (args, kwargs),
            without_compiling() if recipe else contextlib.nullcontext(),
            self._recast(recipe, bool(backward)),
        ):
            found, _ = _results_in(model(*args, **kwargs))
            results = {Key("", "output", 0, path): tensor for path, tensor in found}
            if backward:
                backward(results)
            # One may be a buffer, or the memory of a CUDA graph.
            with without_modes():
                return {key: each.detach().clone() for key, each in results.items()}

    @contextlib.contextmanager
    def _prepared(self, recipe: Recipe | None, with_gradients: bool) -> Iterator[tuple[Any, ...]]:
        dtype = recipe.dtype if recipe else self.dtype

        def placed(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor.detach().to(self.device, copy=True)
            tensor = tensor.detach().to(self.device, dtype, copy=True)
            # A model may write to its input, which autograd forbids for a leaf.
            return tensor.requires_grad_().clone() if with_gradients else tensor

        try:
            with with_stand_ins(self.model), torch.set_grad_enabled(with_gradients):
                yield ArgumentCopier(placed)(self._arguments)
        finally:
            for storage, old in self._overwritten.values():
                if storage.nbytes() != old.nbytes():
                    storage.resize_(old.nbytes())
                storage.copy_(old)

    @contextlib.contextmanager
    def _recast(self, recipe: Recipe | None, with_gradients: bool) -> Iterator[None]:
        if recipe is None:
            yield
            return
        # The truth has the weights as they are, except in a promoted model.
        rounded = self.roundings if self.recipe or not recipe.throughout else {}
        weights = weights_of(self.model)
        names = {id(tensor): name for name, tensor in weights.items()}

        def cast(tensor: Tensor) -> Tensor:
            name = names.pop(id(tensor), "")
            is_parameter = isinstance(tensor, nn.Parameter)
            if not name or not (recipe.throughout or is_parameter or name in rounded):
                return tensor
            return tensor.to(rounded.get(name, tensor.dtype)).to(recipe.dtype)

        # A model may write to its buffers, and TorchScript does not ask before it reads a weight.
        cast_once = TensorCopier(cast)
        for module in self.model.modules():
            for table in tensor_tables(module)[not _is_script(module) :]:
                for name, tensor in list(table.items()):
                    table[name] = cast_once(tensor)
        mode = Recast(recipe, {each: rounded.get(name) for each, name in names.items()})
        with mode, mode.casting_again_in_backward() if with_gradients else contextlib.nullcontext():
            yield
        self.ops_in_float32 |= mode.in_float32


class _Boundaries:
    """The hooks of one run."""

    def __init__(self, visit: Visit, flow: Dataflow | None, *, is_recast: bool) -> None:
        self._visit, self._flow, self._is_recast = visit, flow, is_recast
        self._calls: Counter[tuple[str, str]] = Counter()
        self._running = flow.running if flow else [""]
        self._inputs: dict[str, frozenset[Key]] = {}
        self._thread = threading.get_ident()

    def attach(self, modules: Mapping[str, nn.Module]) -> None:
        """Restoring the modules' attributes removes the hooks."""
        first_names = {id(module): name for name, module in reversed(list(modules.items()))}
        for name, module in modules.items():
            if name and first_names[id(module)] == name and not _is_script(module):
                enter, leave = (functools.partial(x, name) for x in (self.enter, self._leave))
                module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
                module.register_forward_hook(leave)

    def enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._is_elsewhere():
            return args, kwargs
        found = self._cross(name, "input", suffixed_arguments(args, kwargs))
        self._running.append(name)
        return _substituted((args, kwargs), found)

    def _leave(self, name: str, _: nn.Module, args: Any, output: Any) -> Any:
        if self._is_elsewhere():
            return output
        while name in self._running[:-1] and self._running[-1] != name:  # A child has raised.
            self._running.pop()
        found = self._cross(name, "output", suffixed_tensors(output))
        self._running.pop()
        return _substituted(output, found)

    def finish(self, output: Any) -> Results:
        with without_modes():
            found, optional = _results_in(output)
            if self._flow and self._flow.trace:
                self._inputs[""] |= {next(reversed(self._flow.trace))}
        substitutes = self._cross("", "output", found)
        results = {Key("", "output", 0, path): substitutes.get(id(x), x) for path, x in found}
        for key in results if self._flow else ():
            self._flow.trace[key].optional = key.path in optional  # type: ignore[union-attr]
        return results

    def _is_elsewhere(self) -> bool:
        """In a replica's thread, or in a checkpoint's second pass."""
        return threading.get_ident() != self._thread or in_backward()

    def _cross(self, name: str, at: str, found: Suffixed) -> dict[int, Tensor]:
        """The substitutes, by the id of what they replace."""
        call = self._calls[name, at]
        self._calls[name, at] += 1
        # A weight that is passed to a module, as in a parametrisation, is cast by any op on it.
        weights = (x for _, x in found if self._is_recast and isinstance(x, nn.Parameter))
        keys, substitutes = [], {id(each): each.view_as(each) for each in weights}
        inputs = self._inputs.get(name, frozenset()) if at == "output" else frozenset()
        with without_modes():
            for path, original in found:
                if original.is_meta or not original.numel():
                    continue
                keys.append(key := Key(name, at, call, path))
                tensor = substitutes.get(id(original), original)
                value = self._flow.describe(key, tensor, inputs) if self._flow else None
                if (substitute := self._visit(key, tensor, value)) is not None:
                    substitutes[id(original)] = substitute
                    if self._flow:
                        self._flow.replace(key, substitute)
        if at == "input":
            self._inputs[name] = frozenset(keys)
        return substitutes


def _substituted(obj: Any, substitutes: dict[int, Tensor]) -> Any:
    if not substitutes:
        return obj
    return TensorCopier(lambda each: substitutes.get(id(each), each))(obj)


def _results_in(output: Any) -> tuple[Suffixed, set[str]]:
    """Each tensor or number in what a model returns, and the paths of the optional ones."""
    found: dict[str, Tensor] = {}
    optional, visited = set(), set()

    def search(obj: Any, path: str, in_object: bool, depth: int) -> None:
        is_number = isinstance(obj, numbers.Real) and not in_object
        if is_number or (hasattr(obj, "__array_interface__") and obj.dtype.kind in "biufc"):
            obj = torch.tensor(obj)
        if isinstance(obj, Tensor):
            if obj.numel() and not obj.is_meta:
                found[path] = obj
                optional.update([path] * in_object)
        elif depth and id(obj) not in visited:
            inner = list(items(obj))
            if is_object := not inner and is_plain_object(obj):
                inner = list(vars(obj).items())
                visited.add(id(obj))
            for key, each in inner:
                search(
                    each, f"{path}{'.' if path else ':'}{key}", in_object or is_object, depth - 1
                )

    search(output, "", False, _OBJECT_DEPTH)
    return list(found.items()), optional if len(optional) < len(found) else set()


def _is_script(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def _check(role: str, model: nn.Module) -> None:
    if is_distributed(model):
        raise UnsupportedError(
            f"The {role} is spread over several ranks. Compare a whole copy of it on one rank."
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InvalidValueError(
                f"The {role}'s {name!r} has no values yet. Load its weights, or run it once if it "
                "has lazy layers, before comparing it."
            )
