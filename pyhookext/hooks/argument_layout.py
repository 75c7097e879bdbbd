"""Carries a call's arguments through a compiled graph, whose ops take only tensors and strings."""

import ast
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def autocast_dtypes() -> dict[str, torch.dtype]:
    """By the type of each device that has autocast on. torch.compile can trace it."""
    on = [each for each in _AUTOCAST_DEVICES if torch.is_autocast_enabled(each)]
    return {each: torch.get_autocast_dtype(each) for each in on}


def flatten(value: Any, tensors: list[Tensor]) -> str:
    """A Python literal with `...` for each tensor. Traced by torch.compile.

    A number is not spelled out, since the graph would be compiled again for each value.
    """
    if isinstance(value, Tensor):
        tensors.append(value)
        return "..."
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if type(value) is dict:
        pairs = [f"{flatten(key, tensors)}:{flatten(x, tensors)}," for key, x in value.items()]
        return "{" + "".join(pairs) + "}"
    if type(value) in (tuple, list):
        items = "".join([f"{flatten(each, tensors)}," for each in value])
        return f"[{items}]" if type(value) is list else f"({items})"
    return "unknown"


def unflatten(literal: str, tensors: list[Tensor]) -> Any:
    """None if it held anything that `flatten` cannot carry."""
    try:
        return _filled(ast.literal_eval(literal), iter(tensors))
    except ValueError:
        return None


def _filled(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(each, tensors) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(_filled(each, tensors) for each in value)
    return next(tensors) if value is ... else value
