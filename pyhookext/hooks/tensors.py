"""Finds the tensors in whatever a module takes or returns."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

# Ends the search in a container that holds itself.
_MAX_DEPTH = 8


def suffixed_tensors(value: Any) -> list[tuple[str, Tensor]]:
    """Each tensor with what follows the layer's name: nothing for the first, then `:1`, `:key`."""
    if isinstance(value, Tensor):
        return [("", value)]
    return _suffixed(_search(_entries(value), ":", _MAX_DEPTH))


def suffixed_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Tensor]]:
    if len(args) == 1 and not kwargs:
        return suffixed_tensors(args[0])
    return _suffixed(_search([*enumerate(args), *kwargs.items()], ":", _MAX_DEPTH))


def _suffixed(found: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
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
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    return []
