"""Which tensors share their memory, and copies that do not."""

import copy
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from pyhookext.checkpoints.placeholders import Placeholder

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


def ties(state: Mapping[str, object]) -> list[list[str]]:
    """The groups of keys that name one tensor."""
    # Addresses first: an identity for each of many keys keeps the garbage collector busy.
    addresses = {
        key: value.data_ptr() if is_plain(value) else id(value)
        for key, value in state.items()
        if isinstance(value, Tensor)
    }
    uses = Counter(addresses.values())
    groups: dict[Hashable, list[str]] = {}
    for key, address in addresses.items():
        if uses[address] > 1:
            groups.setdefault(identity(state[key]), []).append(key)
    return [group for group in groups.values() if group[1:]]


def owned(value: T) -> T:
    """A copy whose tensors are no views of a file. `deepcopy` would copy their whole storages."""
    done: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if id(node) in done:
            return done[id(node)]
        if isinstance(node, Tensor):
            done[id(node)] = node.detach().clone()
        elif isinstance(node, dict | list):
            done[id(node)] = result = copy.copy(node)
            for key, item in node.items() if isinstance(node, dict) else enumerate(node):
                result[key] = visit(item)
        elif isinstance(node, Placeholder):
            done[id(node)] = stand_in = Placeholder(node.type_name)
            for slot in Placeholder.__slots__:
                setattr(stand_in, slot, visit(getattr(node, slot)))
        elif type(node) is tuple:
            done[id(node)] = tuple(map(visit, node))
        return done.get(id(node), node)

    return cast(T, visit(value))
