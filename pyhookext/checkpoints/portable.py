"""Copies of values that `torch.load(weights_only=True)` opens on a machine with only a CPU."""

import argparse
import dataclasses
import enum
import os
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.placeholders import Placeholder, attributes, kind_of
from pyhookext.checkpoints.ranks import whole
from pyhookext.checkpoints.sharing import identity, is_plain
from pyhookext.errors import InvalidTypeError, InvalidValueError
from pyhookext.torch_internals import has_own_dispatch

_AS_THEY_ARE = (bool, int, float, complex, str, bytearray, torch.dtype, torch.device, torch.Size)


class Packer:
    """Tied tensors stay tied. A rank with `keep=False` only takes part in the gathering."""

    def __init__(self, *, keep: bool = True, dtype: torch.dtype | None = None) -> None:
        self._keep, self._dtype = keep, dtype
        # Each original is held beside its result, so that no id or address is used again.
        self._done: dict[Hashable, tuple[object, Any]] = {}

    def pack(self, value: Any, name: str, depth: int = 0) -> Any:
        if value is None or type(value) in _AS_THEY_ARE:
            return value
        if depth > limits.NESTING // 2:
            raise InvalidValueError(
                f"Cannot save {name[:60]!r}: it holds itself, or is nested too deeply. "
                "Pass plain data."
            )
        if (same := identity(value)) not in self._done:
            self._done[same] = value, self._pack(value, name, depth + 1)
        return self._done[same][1]

    def _pack(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, name)
        if isinstance(value, Mapping):
            packed = {
                self.pack(key, name, depth): self.pack(item, f"{name}.{key}", depth)
                for key, item in value.items()
            }
            # MultiStepLR needs its Counter back.
            return Counter(packed) if isinstance(value, Counter) else packed
        if isinstance(value, list | tuple | set | frozenset | deque | range):
            items = [self.pack(item, f"{name}.{i}", depth) for i, item in enumerate(value)]
            if isinstance(value, set | frozenset):
                return set(items)
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, bytes):
            # Empty bytes pickle as a call that weights_only refuses.
            return bytes(value) or bytearray()
        return self.pack(_as_data(value, name), name, depth)

    def _tensor(self, tensor: Tensor, name: str) -> Tensor | None:
        if is_lazy(tensor) or tensor.is_meta:
            raise InvalidValueError(
                f"Cannot save {name!r}: it is lazy or on the meta device, and has no values yet. "
                "Run or load the model first."
            )
        tensor = whole(tensor.detach())
        if not self._keep:
            return None
        if type(tensor) is not Tensor:
            if has_own_dispatch(tensor):
                raise InvalidTypeError(
                    f"Cannot save {name!r}: a {kind_of(tensor)} does not open without its own "
                    "library. Convert it to a plain tensor, or use that library's way of saving."
                )
            tensor = tensor.as_subclass(Tensor)
        dtype = self._dtype if tensor.is_floating_point() else None
        tensor = tensor.to("cpu", dtype).resolve_conj().resolve_neg()
        # Torch would write all of the storage behind a view.
        if is_plain(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes:
            return tensor.clone()
        return tensor


def _as_data(value: Any, name: str) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, Placeholder) and value.type_name == "argparse.Namespace":
        return attributes(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        if value.ndim and value.dtype.kind in "biufc":
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        return value.tolist()
    if not isinstance(value, type | Placeholder):
        if callable(getattr(value, "state_dict", None)):
            return value.state_dict()
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for kind, convert in ((str, str.__str__), (int, int), (float, float)):
        if isinstance(value, kind):
            return convert(value)
    raise InvalidTypeError(
        f"Cannot save {name!r}: expected tensors, numbers, strings, containers of them or an "
        f"object with state_dict(), but found {kind_of(value)}, which torch.load would refuse "
        "with weights_only. Pass it as plain data."
    )
