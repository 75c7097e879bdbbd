"""Turns the `layers` argument into named modules."""

import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import nn

from pyhookext import torch_internals
from pyhookext.errors import (
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
    suggestion,
    type_name,
)
from pyhookext.wrappers import unwrap

Selector: TypeAlias = str | re.Pattern[str] | type[nn.Module] | nn.Module
Layers: TypeAlias = Selector | Iterable[Selector] | None
Named: TypeAlias = dict[str, nn.Module]


def select(named: Named, layers: Layers) -> Named:
    """The chosen modules in the model's order, each once, under the first name that chose it."""
    if layers is None or isinstance(layers, str | nn.Module) or not isinstance(layers, Iterable):
        layers = [layers]  # type: ignore[list-item]
    wanted = {name for selector in layers for name in _matches(named, selector)}
    first_names: dict[int, str] = {}
    for name, module in named.items():
        if name in wanted:
            _check_hookable(name, module)
            first_names.setdefault(id(module), name)
    return {name: named[name] for name in first_names.values()}


def ancestors(named: Named, chosen: Named) -> Named:
    """The model and every other module that contains a chosen one, each once."""
    chosen_ids = {id(module) for module in chosen.values()}
    names = {""}
    for name, module in named.items():
        if id(module) in chosen_ids:
            names.update(name[: dot.start()] for dot in re.finditer(r"\.", name))
    return select(named, [name for name in named if name in names])


def _matches(named: Named, selector: Any) -> list[str]:
    if selector is None:
        return _leaves(named)
    if isinstance(selector, str) and selector in named:
        return [selector]
    if isinstance(selector, str):
        pattern = _glob(selector)
        found = [name for name in named if name and pattern.fullmatch(name)]
        return found or _refuse(repr(selector), suggestion(selector, filter(None, named)))
    if isinstance(selector, re.Pattern) and isinstance(selector.pattern, str):
        found = [name for name in named if selector.fullmatch(name)]
        return found or _refuse(
            repr(selector),
            f"A regex must match a whole name. {suggestion(selector.pattern, filter(None, named))}",
        )
    if isinstance(selector, type) and issubclass(selector, nn.Module):
        found = [name for name, module in named.items() if isinstance(module, selector)]
        classes = {type_name(module) for module in named.values()}
        return found or _refuse(selector.__name__, suggestion(selector.__name__, classes))
    if isinstance(selector, nn.Module):
        inner = unwrap(selector)
        found = [name for name, module in named.items() if module is inner]
        return found or _refuse(
            f"the given {type_name(selector)}", "Pass a module of this very model, or its name."
        )
    raise InvalidTypeError(
        "Expected layers to be a name, a glob, a compiled regex, a module class, a module or a "
        f"list of those, but found {selector!r}."
    )


def _refuse(selector: str, advice: str) -> list[str]:
    raise InvalidValueError(f"No layer of the model matches {selector}. {advice}".strip())


def _glob(pattern: str) -> re.Pattern[str]:
    wildcards = {"**.": r"(?:.*\.)?", "**": ".*", "*": "[^.]*"}
    pieces = re.split(r"((?<![^.])\*\*\.|\*\*|\*)", pattern)
    return re.compile("".join(wildcards.get(piece) or re.escape(piece) for piece in pieces))


def _leaves(named: Named) -> list[str]:
    # A parametrization such as weight_norm is part of its layer, though torch makes it a child.
    def is_leaf(module: nn.Module) -> bool:
        return set(torch_internals.children(module)) <= {"parametrizations"}

    return [
        name
        for name, module in named.items()
        if is_leaf(module) and "parametrizations" not in name.split(".")
    ]


def _check_hookable(name: str, module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(
            f"{f'Layer {name!r}' if name else 'The model'} is scripted or traced, and TorchScript "
            "runs no Python hooks. Observe the original module, or choose layers outside it."
        )
