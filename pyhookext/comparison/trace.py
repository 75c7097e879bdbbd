"""The tensors that cross a module's boundary, and the graph that they form."""

import math
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.comparison.precision import EXACT, Precision, precision_of
from pyhookext.wrappers import join


class Key(NamedTuple):
    """Finds the same tensor in another run of the same model."""

    module: str
    # "input" or "output", or for a gradient a word with "grad" in it.
    at: str
    call: int = 0
    # What follows the module's name: "" for its first tensor, ":1", or a parameter's name.
    path: str = ""

    @property
    def is_result(self) -> bool:
        return self.module == "" and self.at == "output"

    def __str__(self) -> str:
        if self.at == "param_grad":
            return f"{join(self.module, self.path)} (param_grad)"
        if not self.module:
            return f"model {self.at}{self.path}"
        details = [self.at] * (self.at != "output") + [f"call {self.call + 1}"] * (self.call > 0)
        return self.module + self.path + (f" ({', '.join(details)})" if details else "")


@dataclass(eq=False)
class Value:
    key: Key
    # The module whose own code made it, or passed it on.
    owner: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    # The nearest values that it was computed from, and the coarsest of the ops in between.
    sources: frozenset[Key] = frozenset()
    precision: Precision = EXACT
    # Where this very tensor was first seen, if that was at an earlier boundary.
    alias_of: Key | None = None
    # Whether writing to it would change no weight, and no earlier value.
    writable: bool = False
    # A result from inside an object such as a cache, which the other model need not have.
    optional: bool = False

    @property
    def origin(self) -> Key:
        return self.alias_of or self.key

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_discrete(self) -> bool:
        return precision_of(self.dtype) == EXACT


# In execution order.
Trace = dict[Key, Value]


def comparable(tensor: Tensor) -> Tensor:
    """Its values as a dense, real tensor, which is a view of it where that can be."""
    tensor = tensor.data
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_nested:
        return torch.cat([each.flatten() for each in tensor.unbind()])
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def upstream(trace: Trace, keys: Iterable[Key], passable: Callable[[Key], bool]) -> set[Key]:
    """The values that `keys` come from, by way of passable ones alone."""
    found: set[Key] = set()
    pending = list(keys)
    while pending:
        for source in trace[pending.pop()].sources - found:
            found.add(source)
            if passable(source):
                pending.append(source)
    return found


def live(trace: Trace, results: Collection[Key]) -> Trace:
    """Without the values that none of the `results` depends on."""
    needed = upstream(trace, results, lambda _: True).union(results)
    return {key: value for key, value in trace.items() if key in needed}


def span_precisions(trace: Trace, given: Container[Key]) -> dict[Key, Precision]:
    """For each value, the coarsest op since the given values that it comes from."""
    found: dict[Key, Precision] = {}
    for key, value in trace.items():
        before = (found[each] for each in value.sources if each not in given)
        found[key] = max(value.precision, precision_of(value.dtype), *before)
    return found


def common_ancestor(names: Iterable[str]) -> str:
    """The innermost module that holds all of these."""
    shared = []
    for parts in zip(*(name.split(".") for name in names), strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return ".".join(shared)
