"""Copies of values that `torch.load(weights_only=True)` opens on a machine with only a CPU."""

import argparse
import contextlib
import dataclasses
import enum
import os
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Set
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.placeholders import Placeholder, attributes, kind_of
from pyhookext.checkpoints.ranks import whole
from pyhookext.checkpoints.sharing import identity, is_plain
from pyhookext.devices.containers import items
from pyhookext.errors import InvalidTypeError, InvalidValueError
from pyhookext.torch_internals import has_own_dispatch

_AS_THEY_ARE = (bool, int, float, complex, str, bytearray, torch.dtype, torch.device, torch.Size)
_CONTAINERS = (Mapping, list, tuple, set, frozenset, deque, range)


class PortableCopier:
    """Tied tensors stay tied. A rank with `keep=False` only takes part in the gathering."""

    def __init__(self, *, keep: bool = True, dtype: torch.dtype | None = None) -> None:
        self._keep, self._dtype = keep, dtype
        # Each original is held beside its result, so that no id or address is used again.
        self._done: dict[Hashable, tuple[object, Any]] = {}

    def __call__(self, value: Any, name: str, exact: bool = False, depth: int = 0) -> Any:
        """`exact` is for a module's state, which must not come back as another kind."""
        if value is None or type(value) in _AS_THEY_ARE:
            return value
        if depth > limits.NESTING // 2:
            raise InvalidValueError(
                f"Cannot save {name[:60]!r}: it holds itself, or is nested too deeply. "
                "Pass plain data."
            )
        if (same := identity(value)) not in self._done:
            self._done[same] = value, self._copy(value, name, exact, depth + 1)
        return self._done[same][1]

    def _copy(self, value: Any, name: str, exact: bool, depth: int) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, name)
        if isinstance(value, bytes):
            # Empty bytes pickle as a call that weights_only refuses.
            return bytes(value) or bytearray()
        if not isinstance(value, _CONTAINERS) or hasattr(type(value), "state_dict"):
            return self(_as_data(value, name, exact), name, exact, depth)
        pairs = [
            (self(key, name, exact, depth), self(item, f"{name}.{key}", exact, depth))
            for key, item in items(list(value) if isinstance(value, range) else value)
        ]
        copies = [item for _, item in pairs]
        if not isinstance(value, Mapping | Set):
            return tuple(copies) if isinstance(value, tuple) else copies
        with contextlib.suppress(TypeError):
            result = set(copies) if isinstance(value, Set) else dict(pairs)
            if len(result) == len(value):
                # MultiStepLR needs its Counter back.
                return Counter(result) if isinstance(value, Counter) else result
        raise InvalidValueError(
            f"Cannot save {name!r}: its keys or members are not distinct as plain data. "
            "Use strings or numbers for them."
        )

    def _tensor(self, tensor: Tensor, name: str) -> Tensor | None:
        if is_lazy(tensor) or tensor.is_meta:
            raise InvalidValueError(
                f"Cannot save {name!r}: it is lazy, offloaded or on the meta device, and has no "
                "values there. Run or load the model first, without offloading."
            )
        tensor = whole(tensor.detach())
        if has_own_dispatch(tensor) or tensor.is_nested or tensor.is_mkldnn:
            raise InvalidTypeError(
                f"Cannot save {name!r}: it is a nested, MKL-DNN or other special kind of tensor "
                f"({kind_of(tensor)}). Convert it to a plain one, or save it with its library."
            )
        if not self._keep:
            return None
        tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
        dtype = self._dtype if tensor.is_floating_point() else None
        tensor = tensor.to("cpu", dtype).resolve_conj().resolve_neg()
        # Torch would write all of the storage behind a view.
        if is_plain(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes:
            return tensor.clone()
        return tensor


def _as_data(value: Any, name: str, exact: bool) -> Any:
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        if value.ndim and value.dtype.kind in "biufc":
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        return value.tolist()
    if isinstance(value, Placeholder) and value.type_name == "argparse.Namespace":
        return attributes(value)
    if not (exact or isinstance(value, type | Placeholder)):
        if isinstance(value, enum.Enum):
            return value.value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            return vars(value)
        if callable(getattr(value, "state_dict", None)):
            return value.state_dict()
        if dataclasses.is_dataclass(value):
            return dict(items(value))
    for kind, convert in ((str, str.__str__), (int, int), (float, float)):
        if isinstance(value, kind):
            return convert(value)
    raise InvalidTypeError(
        f"Cannot save {name!r}: expected tensors, numbers, strings or containers of them, but "
        f"found {kind_of(value)}, which would not come back. Pass it as plain data."
    )
