"""A private name that a torch release lacks must cost only the feature that needs it."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from pyhookext.errors import UnsupportedError, notify


def private(name: str, stand_in: Callable[..., Any], cost: str | None) -> Callable[..., Any]:
    """The function called `"module:attribute"`, or else `stand_in`, which announces its `cost`."""
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        if cost is None:
            return stand_in

        def function(*args: Any) -> Any:
            announce_missing(name.replace(":", "."), cost)
            return stand_in(*args)

    return function


def required(name: str, cost: str) -> Any:
    """What is called `"module:attribute"`, for a feature that cannot do without it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise UnsupportedError(_lacking(name.replace(":", "."), cost)) from None


_announced: set[str] = set()


def announce_missing(name: str, cost: str) -> None:
    if name not in _announced:
        _announced.add(name)
        notify(_lacking(name, cost))


def _lacking(name: str, cost: str) -> str:
    return (
        f"torch {torch.__version__} lacks something that pyhookext uses ({name}), so {cost}. "
        "Upgrade pyhookext, or use an earlier torch."
    )
