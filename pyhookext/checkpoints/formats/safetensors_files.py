"""Safetensors files, read and written by the `safetensors` library."""

import ctypes
import json
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import FormatError
from pyhookext.checkpoints.formats.destination import (
    MARK,
    Destination,
    RawCheckpoint,
    bytes_tensor,
    check_mark,
)
from pyhookext.checkpoints.formats.mapped_files import MappedFile
from pyhookext.errors import InvalidValueError
from pyhookext.torch_internals.serialization import METADATA

# By their names in a file's header.
DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def read_safetensors(data: MappedFile, path: Path | None, to: Destination) -> RawCheckpoint:
    """Without `safetensors.torch`, which needs packages that the library does not install."""
    import safetensors

    library: Any = safetensors
    (length,) = data.unpack("<Q")
    limits.check(length, limits.HEADER_BYTES, "bytes of header")
    header = data.view(length).tobytes()
    limits.check(header.count(b'"data_offsets"'), limits.TENSORS_IN_A_FILE, "tensors")
    # The library maps a file only if its path is UTF-8.
    if path is not None and path.is_file() and str(path).isprintable():
        with library.safe_open(path, framework="pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            found = {name: _mapped(file, name, to.wants_data) for name in names}
    else:
        found = {name: _copied(**each) for name, each in sorted(library.deserialize(data[:]))}
        metadata = json.loads(header).get("__metadata__") or {}
    weights = OrderedDict((name, to.tensor(tensor)) for name, tensor in found.items())
    if MARK not in metadata:
        return RawCheckpoint("safetensors", weights, metadata)

    mark = json.loads(metadata[MARK])
    check_mark(mark)
    weights.update({name: weights[kept] for name, kept in mark["tied"].items()})
    vars(weights).update({MARK: mark, METADATA: mark["metadata"]})
    return RawCheckpoint("safetensors", weights, dict(mark["extras"]))


def _mapped(file: Any, name: str, wants_data: bool) -> Tensor:
    """A view of the mapped file. Making one reads its first page, which an outline need not."""
    outline = None if wants_data else file.get_slice(name)
    if outline is not None and outline.get_dtype() in DTYPES:
        return torch.empty(outline.get_shape(), dtype=DTYPES[outline.get_dtype()], device="meta")
    return cast(Tensor, file.get_tensor(name))


def _copied(dtype: str, shape: list[int], data: bytearray) -> Tensor:
    if dtype not in DTYPES:
        raise FormatError(f"It has {dtype} tensors, which open only from a file at a UTF-8 path.")
    return bytes_tensor(data, DTYPES[dtype]).view(DTYPES[dtype]).view(shape)


def write_safetensors(tensors: Mapping[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    """For contiguous CPU tensors. The library's own `save_file` needs NumPy."""
    import safetensors

    library: Any = safetensors
    try:
        described = {name: _described(library, tensor) for name, tensor in tensors.items()}
        library.serialize_file(described, str(path), metadata=metadata)
    except library.SafetensorError as error:
        if code := re.search(r"(?:os error|Os \{ code:) (\d+)", str(error)):
            raise OSError(int(code[1]), str(error)) from error
        raise InvalidValueError(f"Safetensors cannot hold these tensors: {error}.") from error


def _described(library: Any, tensor: Tensor) -> Any:
    common = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
    if hasattr(library, "TensorSpec"):
        return library.TensorSpec(**common, data_ptr=tensor.data_ptr(), data_len=tensor.nbytes)
    # Before 0.8 the library takes bytes.
    data = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return {**common, "data": bytes(data)}
