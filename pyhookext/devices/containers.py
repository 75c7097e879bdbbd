"""Walking nested containers.

`torch.utils._pytree` cannot do it here: it takes dataclasses, sets and subclasses of dict for
leaves, never ends on a cycle, and visits a shared part once for each way to it.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

_ATOMS = {str, int, float, bool, type(None)}


def items(obj: Any) -> Iterable[tuple[Any, Any]]:
    """What a container holds, by key, field or position. Anything else holds nothing."""
    if isinstance(obj, Mapping):
        return obj.items()
    if isinstance(obj, list | tuple | set | frozenset | deque):
        return zip(getattr(obj, "_fields", range(len(obj))), obj, strict=True)
    if _is_dataclass(obj):
        names = (field.name for field in dataclasses.fields(obj))
        return ((name, getattr(obj, name)) for name in names if hasattr(obj, name))
    return ()


def _is_dataclass(obj: object) -> bool:
    return dataclasses.is_dataclass(obj) and not isinstance(obj, type)


class Copier:
    """Copies containers, keeping their types, shared parts and cycles.

    A subclass extends `convert` for the values that it changes.
    """

    def __init__(self) -> None:
        # Each original is held beside its result, so that no id is used again.
        self._done: dict[int, tuple[object, Any]] = {}

    def __call__(self, obj: Any) -> Any:
        if type(obj) in _ATOMS:
            return obj
        if id(obj) not in self._done:
            self._done[id(obj)] = obj, self.convert(obj)
        return self._done[id(obj)][1]

    def convert(self, obj: Any) -> Any:
        if isinstance(obj, tuple | set | frozenset):
            return getattr(obj, "_make", type(obj))([self(item) for item in obj])
        is_indexed = isinstance(obj, Mapping | list | deque)
        if not (is_indexed or _is_dataclass(obj)):
            return obj
        result = _shallow_copy(obj)
        self._done[id(obj)] = obj, result
        for key, item in items(obj):
            if is_indexed:
                result[key] = self(item)
            else:
                object.__setattr__(result, key, self(item))
        return result


def _shallow_copy(obj: Any) -> Any:
    if not isinstance(obj, Mapping) or isinstance(obj, dict):
        return copy.copy(obj)
    if not isinstance(obj, MutableMapping):
        return {}
    # A shallow copy of a hand-made mapping still shares the dict behind it.
    inner = getattr(result := copy.copy(obj), "__dict__", {})
    inner.update({k: copy.copy(v) for k, v in inner.items() if isinstance(v, dict)})
    return result
