"""Turns the placeholders that stand for plain data into that data, with or without NumPy."""

import contextlib
import math
import re
import sys
from collections import OrderedDict
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.formats import tensors
from pyhookext.checkpoints.formats.contents import Destination
from pyhookext.checkpoints.placeholders import Placeholder, attributes
from pyhookext.torch_internals.serialization import MODULES

_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_NUMPY_FUNCTION = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(\w+)")
# The tensor classes of torch before 0.4, which pickled themselves like any object.
_OLD_TENSOR = re.compile(r"torch\.(?:cuda\.)?[A-Z][a-z]+Tensor")
_VARIABLES = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_NESTED = (dict, list, tuple, set, frozenset, Placeholder, tensors.Storage)


def plain(value: Any, destination: Destination, file_size: int) -> Any:
    return _Simplifier(destination, file_size).convert(value, 0)


class _Simplifier:
    def __init__(self, destination: Destination, file_size: int) -> None:
        self._destination = destination
        self._most_bytes, self._bytes = limits.expanded_bytes(file_size), 0
        # Each original is held beside its result, so that no id is used again.
        self._done: dict[int, tuple[Any, Any]] = {}

    def convert(self, value: Any, depth: int) -> Any:
        if not isinstance(value, _NESTED) or isinstance(value, torch.Size):
            return value
        if id(value) not in self._done:
            limits.check(depth, limits.NESTING, "levels of nesting")
            # What can be part of a cycle changes in place.
            if not isinstance(value, tuple | frozenset):
                self._done[id(value)] = value, value
            self._done[id(value)] = value, self._convert(value, depth + 1)
        return self._done[id(value)][1]

    def _convert(self, value: Any, depth: int) -> Any:
        items: list[Any] = []
        if isinstance(value, tensors.Storage):
            return tensors.strided(value, 0, (value.data.nbytes() // value.dtype.itemsize,), (1,))
        if isinstance(value, Placeholder):
            if value.entries and not _is_module(value):
                # A subclass of dict, such as Lightning's AttributeDict, may refer to itself.
                self._done[id(value)] = value, value.entries
            for slot in ("arguments", "state", "entries", "members"):
                if isinstance(part := getattr(value, slot), _NESTED) and part:
                    setattr(value, slot, self.convert(part, depth))
            return self._simplified(value)
        if isinstance(value, dict):
            for key, item in value.items():
                items.append((self.convert(key, depth), key, self.convert(item, depth)))
            value.clear()
            for key, old_key, item in items:
                value[key if _is_simple(key) else old_key] = item
            if isinstance(value, OrderedDict):
                for name, item in vars(value).items():
                    vars(value)[name] = self.convert(item, depth)
            return value
        for item in value:
            items.append(self.convert(item, depth))
        if isinstance(value, list):
            value[:] = items
            return value
        if isinstance(value, tuple):
            return tuple(items)
        return type(value)(items) if all(map(_is_simple, items)) else value

    def _simplified(self, value: Placeholder) -> Any:
        name, arguments, state = value.type_name, value.arguments, value.state
        if arguments is None or _is_module(value):
            return value
        if function := _NUMPY_FUNCTION.fullmatch(name):
            return self._numpy(function[1], value, arguments)
        if _OLD_TENSOR.fullmatch(name) and isinstance(state, tuple) and len(state) == 4:
            whole, *layout = state
            data = tensors.Storage(whole.untyped_storage(), whole.dtype, 0)
            return tensors.strided(data, *layout)
        if name in _VARIABLES:
            parts = (*(state[:1] if isinstance(state, tuple) else ()), *arguments)
            return next((part for part in parts if isinstance(part, Tensor)), value)
        if name == "torch.device":
            with contextlib.suppress(RuntimeError, TypeError):
                return torch.device(*arguments)
        if name.startswith("pathlib.") and all(isinstance(part, str) for part in arguments):
            return str((PureWindowsPath if "Windows" in name else PurePosixPath)(*arguments))
        if name == "collections.deque":
            return value.members
        return value.entries or value.members or value

    def _numpy(self, function: str, value: Placeholder, arguments: tuple[Any, ...]) -> Any:
        """Scalars become Python's own, arrays of numbers tensors, and arrays of objects lists."""
        if function == "scalar" and len(arguments) == 2:
            (kind, data), shape, fortran = arguments, (), False
        elif function == "_reconstruct" and isinstance(value.state, tuple):
            shape, kind, fortran, data = value.state[-4:]
        elif function == "_frombuffer" and len(arguments) == 4:
            data, kind, shape, order = arguments
            fortran = order == "F"
        else:
            return value
        code = kind.arguments[0]
        if code.startswith("O"):
            return data[0] if function != "scalar" and not shape else data
        self._bytes += len(data)
        limits.check(self._bytes, self._most_bytes, "bytes of arrays")
        data = data.encode("latin1") if isinstance(data, str) else b"" + data
        big_endian = kind.state[1] == ">"
        if function == "scalar" and code[0] in "US":
            return data if code[0] == "S" else data.decode(f"utf-32-{'be' if big_endian else 'le'}")
        dtype = _torch_dtype(code)
        if dtype is None:
            return value
        tensors.check_shape(shape)
        if math.prod(shape) * dtype.itemsize != len(data):
            raise ValueError(f"an array of shape {shape} has {len(data):,} bytes")
        array = torch.empty(0, dtype=dtype, device="cpu")
        if data:
            array = torch.frombuffer(bytearray(data), dtype=dtype).clone()
            if big_endian != (sys.byteorder == "big"):
                array.untyped_storage().byteswap(dtype)
        if function == "scalar":
            return array.item()
        if fortran:
            array = array.view(shape[::-1]).permute(*reversed(range(len(shape)))).contiguous()
        return self._destination.tensor(array.view(shape), borrowed=False)


def _torch_dtype(code: str) -> torch.dtype | None:
    if code == "b1":
        return torch.bool
    if code[0] not in _NUMPY_KINDS or not code[1:].isdecimal():
        return None
    return vars(torch).get(f"{_NUMPY_KINDS[code[0]]}{8 * int(code[1:])}")


def _is_module(value: Placeholder) -> bool:
    return MODULES in attributes(value)


def _is_simple(key: object) -> bool:
    return isinstance(key, str | int | float | bytes | Tensor)
