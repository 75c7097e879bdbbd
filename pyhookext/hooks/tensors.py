"""Finds the tensors in whatever a module takes or returns."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

# Ends the search in a container that holds itself.
_MAX_DEPTH = 8

Suffixed = list[tuple[str, Tensor]]


def suffixed_tensors(value: Any) -> Suffixed:
    """Each tensor with what follows the layer's name: nothing for the first, then `:1`, `:key`."""
    if isinstance(value, Tensor):
        return [("", value)]
    return _suffixed(_search(_entries(value), ":", _MAX_DEPTH))


def suffixed_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Suffixed:
    if len(args) == 1 and not kwargs:
        return suffixed_tensors(args[0])
    return _suffixed(_search([*enumerate(args), *kwargs.items()], ":", _MAX_DEPTH))


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """Searches only once it is iterated."""
    for _, tensor in suffixed_arguments(args, kwargs):
        yield tensor


def _suffixed(found: Iterable[tuple[str, Tensor]]) -> Suffixed:
    return [(path if place else "", tensor) for place, (path, tensor) in enumerate(found)]


def _search(
    entries: Iterable[tuple[Any, Any]], prefix: str, depth: int
) -> Iterator[tuple[str, Tensor]]:
    for key, value in entries:
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif depth and (inner := _entries(value)):
            yield from _search(inner, f"{prefix}{key}.", depth - 1)


def _entries(value: Any) -> list[tuple[Any, Any]]:
    # Torch 2.11 cannot compile the dataclass check for a constant.
    if value is None or isinstance(value, (int, float, str, torch.dtype, torch.device)):
        return []
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    return []


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions, outermost in memory first."""
    strides = tensor.stride()
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])
