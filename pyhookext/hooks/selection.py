"""Turns the `layers` argument into named modules."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn

from pyhookext.errors import (
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
    suggestion,
    type_name,
)
from pyhookext.hooks.layer_kinds import is_computing_layer
from pyhookext.wrappers import unwrap

Selector: TypeAlias = str | re.Pattern[str] | type[nn.Module] | nn.Module
Layers: TypeAlias = Selector | Iterable[Selector] | None
Named: TypeAlias = dict[str, nn.Module]

SCRIPTED = (
    "is scripted or traced, and TorchScript runs no Python hooks. Observe the original module, or "
    "choose layers outside it."
)


@dataclass
class Selection:
    """The `layers` argument, checked, in a form that holds no module and can be applied again."""

    names: set[str] = field(default_factory=set)
    patterns: list[re.Pattern[str]] = field(default_factory=list)
    classes: tuple[type[nn.Module], ...] = ()
    computing_layers: bool = False

    @classmethod
    def parse(cls, named: Named, layers: Layers) -> "Selection":
        selection = cls()
        several = isinstance(layers, Iterable) and not isinstance(layers, str | nn.Module)
        for selector in layers if several else [layers]:  # type: ignore[union-attr]
            selection._add(named, selector)
        for name, module in selection.among(named).items():
            if is_scripted(module):
                raise UnsupportedError(f"{f'Layer {name!r}' if name else 'The model'} {SCRIPTED}")
        return selection

    def among(self, named: Named) -> Named:
        """The chosen modules in the model's order, each under the first name that chose it."""
        return _each_once({name: x for name, x in named.items() if self._matches(name, x)})

    def _matches(self, name: str, module: nn.Module) -> bool:
        return (
            name in self.names
            or isinstance(module, self.classes)
            or any(pattern.fullmatch(name) for pattern in self.patterns)
            or (self.computing_layers and is_computing_layer(name, module))
        )

    def _add(self, named: Named, selector: Any) -> None:
        if selector is None:
            self.computing_layers = True
        elif isinstance(selector, str) and selector in named:
            self.names.add(selector)
        elif isinstance(selector, str):
            self.patterns.append(_glob(selector))
            if not any(map(self.patterns[-1].fullmatch, named)):
                raise _no_match(repr(selector), suggestion(selector, filter(None, named)))
        elif isinstance(selector, re.Pattern) and isinstance(selector.pattern, str):
            self.patterns.append(selector)
            if not any(map(selector.fullmatch, named)):
                closest = suggestion(selector.pattern, filter(None, named))
                raise _no_match(repr(selector), f"A regex must match a whole name. {closest}")
        elif isinstance(selector, type) and issubclass(selector, nn.Module):
            self.classes += (selector,)
            if not any(isinstance(module, selector) for module in named.values()):
                classes = set(map(type_name, named.values()))
                raise _no_match(selector.__name__, suggestion(selector.__name__, classes))
        elif isinstance(selector, nn.Module):
            inner = unwrap(selector)
            names = [name for name, module in named.items() if module is inner]
            self.names.update(names)
            if not names:
                advice = "Pass a module of this very model, or its name."
                raise _no_match(f"the given {type_name(selector)}", advice)
        else:
            raise InvalidTypeError(
                "Expected layers to be a name, a glob, a compiled regex, a module class, a module "
                f"or a list of those, but found {selector!r}."
            )


def select(named: Named, layers: Layers) -> Named:
    return Selection.parse(named, layers).among(named)


def ancestors(named: Named, chosen: Named) -> Named:
    """The model and every other module that contains a chosen one, each once."""
    chosen_ids = {id(module) for module in chosen.values()}
    names = {""}
    for name, module in named.items():
        if id(module) in chosen_ids:
            names.update(name[: dot.start()] for dot in re.finditer(r"\.", name))
    return _each_once({name: module for name, module in named.items() if name in names})


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def _each_once(named: Named) -> Named:
    first_names: dict[int, str] = {}
    for name, module in named.items():
        first_names.setdefault(id(module), name)
    return {name: named[name] for name in first_names.values()}


def _no_match(selector: str, advice: str) -> InvalidValueError:
    return InvalidValueError(f"No layer of the model matches {selector}. {advice}".strip())


def _glob(pattern: str) -> re.Pattern[str]:
    wildcards = {"**.": r"(?:.*\.)?", "**": ".*", "*": "[^.]*"}
    pieces = re.split(r"((?<![^.])\*\*\.|\*\*|\*)", pattern)
    body = "".join(wildcards.get(piece) or re.escape(piece) for piece in pieces)
    return re.compile(f"(?=.){body}")  # The model itself is chosen only by name.
