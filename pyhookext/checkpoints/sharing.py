"""Which tensors share their memory, and copies that do not."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from pyhookext.devices.containers import Copier

T = TypeVar("T")


def is_plain(value: object) -> bool:
    """Whether `value` is an ordinary dense tensor with memory of its own."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested)


def identity(value: object) -> Hashable:
    """Equal for tied weights, even where they are two objects."""
    if isinstance(value, Tensor) and is_plain(value) and value.numel():
        lazy = value.is_conj(), value.is_neg()
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), lazy
    return id(value)


def ties(state: Mapping[str, object]) -> list[tuple[str, ...]]:
    """The groups of keys that name one tensor."""
    groups: dict[Hashable, tuple[str, ...]] = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            same = identity(value)
            groups[same] = (*groups.get(same, ()), key)
    return [group for group in groups.values() if group[1:]]


class _Cloner(Copier):
    def convert(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor):
            return super().convert(obj)
        # Not every quantized tensor can be cloned, and `deepcopy` copies a view's whole storage.
        return copy.deepcopy(obj) if obj.is_quantized else obj.detach().clone()


def owned(value: T) -> T:
    """A copy whose tensors are no views of a file."""
    return cast(T, _Cloner()(value))
