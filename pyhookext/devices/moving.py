"""`move`: one call for models, optimizers and batches."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer

from pyhookext.devices.containers import Copier
from pyhookext.devices.resolving import DeviceLike, resolve_device
from pyhookext.errors import InvalidTypeError, InvalidValueError
from pyhookext.torch_internals.serialization import convert_tensors, tensor_slots

T = TypeVar("T")


def move(obj: T, device: DeviceLike, dtype: torch.dtype | None = None) -> T:
    """Put `obj` on `device`, and return it.

        model, optimizer, batch = hx.move((model, optimizer, batch), "auto")

    Modules and optimizers change in place. Tensors and containers are left as they are, and moved
    copies are returned; like `Tensor.to`, a tensor that needs no change is not copied. `dtype`
    applies to floating-point tensors only.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidTypeError(
            f"Expected a floating-point dtype such as torch.bfloat16, but found {dtype!r}. "
            "Integer tensors are never cast: use Tensor.to for that."
        )
    return cast(T, _Mover(resolve_device(device), dtype)(obj))


def counts_on_host(group: Mapping[str, Any], name: object) -> bool:
    """Whether torch keeps this entry of an optimizer's state on the CPU, wherever the rest is."""
    return is_counter(name) and not (group.get("fused") or group.get("capturable"))


def is_counter(name: object) -> bool:
    return name in ("step", "mu_product")


class _Mover(Copier):
    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._device, self._dtype = device, dtype

    def convert(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            return self._tensor(obj)
        if isinstance(obj, nn.Module):
            return self._module(obj)
        if isinstance(obj, Optimizer):
            return self._optimizer(obj)
        if isinstance(obj, PackedSequence):
            # Its batch sizes must stay on the CPU.
            data, sizes, *orders = obj
            return PackedSequence(self(data), sizes, *map(self, orders))
        return super().convert(obj)

    def _tensor(self, tensor: Tensor) -> Tensor:
        self._check(tensor)
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)

    def _check(self, tensor: Tensor) -> None:
        if tensor.is_meta and self._device.type != "meta":
            raise InvalidValueError(
                f"Expected tensors with values to move to {self._device}, but found one on the "
                "meta device. Fill the model with hx.load_checkpoint or to_empty first."
            )

    def _module(self, module: nn.Module) -> nn.Module:
        slots = list(tensor_slots(module))
        for _, _, _, tensor in slots:
            self._check(tensor)
        convert_tensors(module, self._tensor)
        # Torch converts each use of a shared tensor on its own, which can untie them.
        for _, owner, name, old in slots:
            new = self._done.setdefault(id(old), (old, getattr(owner, name)))[1]
            if new is not getattr(owner, name) and type(new) is type(getattr(owner, name)):
                setattr(owner, name, new)
        return module

    def _optimizer(self, optimizer: Optimizer) -> Optimizer:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                for name, value in state.items():
                    if isinstance(value, Tensor) and is_counter(name):
                        # Never cast: bfloat16 cannot count past 256.
                        on_host = counts_on_host(group, name)
                        state[name] = value.to("cpu" if on_host else self._device)
                    else:
                        state[name] = self(value)
        return optimizer
