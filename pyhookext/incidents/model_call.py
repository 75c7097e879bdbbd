"""One call of a model, kept so that it can be run again."""

import contextlib
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.devices.containers import Copier, items
from pyhookext.hooks.argument_layout import autocast_dtypes
from pyhookext.hooks.tensors import suffixed_arguments
from pyhookext.statistics.stats import Stats
from pyhookext.torch_internals.tracing import Caller


class TensorCopier(Copier):
    """Copies containers, with `function` applied to each tensor in them."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def convert(self, obj: Any) -> Any:
        return self._function(obj) if isinstance(obj, Tensor) else super().convert(obj)


def cloned(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def random_state(device: torch.device) -> dict[str, Any]:
    """Of every generator that a model on `device` may draw from. It needs no sync."""
    state = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    if numpy := sys.modules.get("numpy.random"):
        state["numpy"] = numpy.get_state()
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    if "device" in state and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state["device"], device)
    if "numpy" in state:
        sys.modules["numpy.random"].set_state(state["numpy"])


@dataclass(eq=False)
class ModelCall:
    # The model is "". A part of it has a name where the model itself is never called.
    name: str
    random_state: dict[str, Any]
    with_gradients: bool
    # Copies of the positional and the keyword arguments.
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    autocast: dict[str, torch.dtype] = field(default_factory=dict)
    caller: Caller = field(default_factory=Caller)
    # What each backward pass brought to each output, by the output's suffix.
    output_gradients: dict[str, list[Tensor]] = field(default_factory=dict)
    # Of a part's outputs. The guard reads those of the model itself.
    outputs: list[Stats] = field(default_factory=list)
    backpropagated: bool = False
    # The pass within its step, and the part of the batch where DataParallel has split that.
    pass_number: int = 0
    shard: int = 0

    def keep(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arguments = TensorCopier(cloned)((args, kwargs))

    @property
    def tensors(self) -> list[Tensor]:
        return [each for _, each in suffixed_arguments(*self.arguments or ((), {}))]

    @contextlib.contextmanager
    def as_it_ran(self, device: torch.device) -> Iterator[None]:
        """The caller restores the random state."""
        set_random_state(self.random_state, device)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.with_gradients))
            for kind in {*self.autocast, *autocast_dtypes()}:
                dtype = self.autocast.get(kind)
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            yield

    def inputs(self, module: nn.Module) -> Any:
        """A tuple of arguments, or a dict where any was passed by keyword."""
        args, kwargs = self.arguments or ((), {})
        if not kwargs:
            return args
        parameters = inspect.signature(module.forward).parameters.values()
        names = [
            x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
        ]
        keys = [*names, *range(len(names), len(args))]
        return {**dict(zip(keys, args, strict=False)), **kwargs}

    def portable(self, model: nn.Module, most_bytes: int) -> dict[str, Any]:
        """What a replay elsewhere needs. Beside the arguments, what fits in `most_bytes`."""
        args, kwargs = self.arguments or ((), {})
        contents: dict[str, Any] = {
            "module": self.name,
            "args": args,
            "kwargs": kwargs,
            "random_state": self.random_state,
            "autocast": self.autocast,
            "output_gradients": {key: sum(x[1:], x[0]) for key, x in self.output_gradients.items()},
            "weights": dict([*model.named_parameters(), *model.named_buffers()]),
        }
        room = most_bytes - size_of(self.tensors)
        for key in ("output_gradients", "weights"):
            if (size := size_of(list(contents[key].values()))) <= room:
                room -= size
            else:
                contents[key] = None
        portable: dict[str, Any] = _Portable()(contents)
        return portable


def size_of(tensors: list[Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors)


class _Portable(Copier):
    """Makes what `torch.load(weights_only=True)` opens. Other objects leave their type's name."""

    def convert(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            plain = type(obj) in (Tensor, nn.Parameter)
            return obj.detach().to("cpu", copy=True) if plain else f"<{type(obj).__name__}>"
        if obj is None or type(obj) in (bool, int, float, complex, str, torch.dtype, torch.device):
            return obj
        if isinstance(obj, list | tuple):
            return (list if isinstance(obj, list) else tuple)(map(self, obj))
        if (pairs := list(items(obj))) or isinstance(obj, Mapping):
            return {self(key): self(value) for key, value in pairs}
        return self(obj.tolist()) if hasattr(obj, "tolist") else f"<{type(obj).__name__}>"
