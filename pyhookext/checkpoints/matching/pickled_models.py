"""The weights of a whole pickled model, rebuilt without its classes."""

from typing import Any

from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.matching.keys import MODULE
from pyhookext.checkpoints.placeholders import Placeholder, attributes
from pyhookext.torch_internals.serialization import (
    BUFFERS,
    COMPILED,
    MODULES,
    NON_PERSISTENT,
    PARAMETERS,
)
from pyhookext.wrappers import join


def is_scripted(value: object) -> bool:
    return isinstance(value, Placeholder) and value.type_name.startswith("__torch__.")


def is_module(value: object) -> bool:
    return isinstance(value, Placeholder) and (
        MODULES in attributes(value) or is_scripted(value) or _is_compiled(value)
    )


def _is_compiled(value: Placeholder) -> bool:
    return value.type_name.endswith(".OptimizedModule") and bool(value.arguments)


class Flattener:
    """Counts over all the models of a file: a few shared modules can stand for billions."""

    def __init__(self) -> None:
        self._count = 0

    def flatten(self, module: Placeholder) -> tuple[dict[str, Any], set[str]]:
        """The model's state dict, and the paths of the real children that are named `module`."""
        state: dict[str, Any] = {}
        real: set[str] = set()
        pending = [("", module, 0)]
        while pending:
            path, module, depth = pending.pop()
            own, children = _parts(module)
            self._count += len(own) + len(children)
            limits.check(self._count, limits.TENSORS_IN_A_FILE, "modules and tensors")
            limits.check(depth, limits.NESTING, "levels of nesting")
            limits.check(len(path), limits.KEY_LENGTH, "characters in a key")
            state.update({join(path, k): v for k, v in own.items() if v is not None})
            # Every kind of DataParallel has `device_ids`, whatever its class is called.
            if MODULE in children and "device_ids" not in attributes(module):
                real.add(join(path, MODULE))
            for name, child in reversed(children.items()):
                if is_module(child):
                    pending.append((join(path, name), child, depth + 1))
        return state, real


def _parts(module: Placeholder) -> tuple[dict[str, Any], dict[str, Any]]:
    held = attributes(module)
    if is_scripted(module):
        return {k: v for k, v in held.items() if isinstance(v, Tensor)}, held
    if _is_compiled(module) and module.arguments:
        return {}, {COMPILED: module.arguments[0]}
    unsaved = held.get(NON_PERSISTENT) or ()
    buffers = {k: v for k, v in (held.get(BUFFERS) or {}).items() if k not in unsaved}
    return {**(held.get(PARAMETERS) or {}), **buffers}, held[MODULES] or {}
