"""Turns the placeholders that stand for plain data into that data, with or without NumPy."""

import contextlib
import math
import re
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.formats import tensors
from pyhookext.checkpoints.formats.destination import Destination, bytes_tensor
from pyhookext.checkpoints.placeholders import Placeholder, attributes
from pyhookext.devices.containers import Copier
from pyhookext.torch_internals.serialization import MODULES

_NUMPY_DTYPES = {"b1": torch.bool} | {
    f"{kind[0]}{size}": getattr(torch, f"{kind}{8 * size}")
    for kind in ("float", "int", "uint", "complex")
    for size in (1, 2, 4, 8, 16)
    if hasattr(torch, f"{kind}{8 * size}")
}
_NUMPY_FUNCTION = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(\w+)")
# The tensor classes of torch before 0.4, which pickled themselves like any object.
_OLD_TENSOR = re.compile(r"torch\.(?:cuda\.)?[A-Z][a-z]+Tensor")
_VARIABLES = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")


class Simplifier(Copier):
    def __init__(self, destination: Destination, file_size: int) -> None:
        super().__init__()
        self._destination = destination
        self._most_bytes, self._bytes = limits.expanded_bytes(file_size), 0

    def convert(self, value: Any) -> Any:
        if isinstance(value, Tensor) or not value:
            return value
        if isinstance(value, tensors.Storage):
            return tensors.strided(value, 0, (value.data.nbytes() // value.dtype.itemsize,), (1,))
        if isinstance(value, set | frozenset):
            return type(value)(map(self._key, value))
        if isinstance(value, dict) and Placeholder in map(type, value):
            for key in list(value):
                value[self._key(key)] = value.pop(key)
        if not isinstance(value, Placeholder):
            return super().convert(value)
        is_module = MODULES in attributes(value)
        # A subclass of dict or list, such as Lightning's AttributeDict, becomes a plain one.
        if (value.entries or value.members) and not is_module:
            return self(value.entries or value.members)
        self._done[id(value)] = value, value
        value.arguments, value.state = self(value.arguments), self(value.state)
        return value if is_module else self._simplified(value)

    def _key(self, key: Any) -> Any:
        return new if isinstance(new := self(key), str | int | float | bytes | Tensor) else key

    def _simplified(self, value: Placeholder) -> Any:
        name, arguments, state = value.type_name, value.arguments, value.state
        if arguments is None:
            return value
        if function := _NUMPY_FUNCTION.fullmatch(name):
            return self._numpy(function[1], value, arguments)
        if _OLD_TENSOR.fullmatch(name) and isinstance(state, tuple) and len(state) == 4:
            whole, *layout = state
            data = tensors.Storage(whole.untyped_storage(), whole.dtype, self._most_bytes)
            return tensors.strided(data, *layout)
        if name in _VARIABLES:
            parts = (*(state[:1] if isinstance(state, tuple) else ()), *arguments)
            return next((part for part in parts if isinstance(part, Tensor)), value)
        if name == "torch.device":
            with contextlib.suppress(RuntimeError, TypeError):
                return torch.device(*arguments)
        if name.startswith("pathlib.") and all(isinstance(part, str) for part in arguments):
            return str((PureWindowsPath if "Windows" in name else PurePosixPath)(*arguments))
        return [] if name == "collections.deque" else value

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
        byteorder = "big" if kind.state[1] == ">" else "little"
        if function == "scalar" and code[0] in "US":
            return data if code[0] == "S" else data.decode(f"utf-32-{byteorder[0]}e")
        if (dtype := _NUMPY_DTYPES.get(code)) is None:
            return value
        tensors.check_shape(shape)
        if math.prod(shape) * dtype.itemsize != len(data):
            raise ValueError(f"an array of shape {shape} has {len(data):,} bytes")
        array = bytes_tensor(bytearray(data), dtype, byteorder).view(dtype)
        if function == "scalar":
            return array.item()
        if fortran:
            array = array.view(shape[::-1]).permute(*reversed(range(len(shape)))).contiguous()
        return self._destination.tensor(array.view(shape))
