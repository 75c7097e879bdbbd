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
from pyhookext.checkpoints.formats.contents import MARK, Contents, Destination, check_mark
from pyhookext.checkpoints.formats.streams import Stream
from pyhookext.torch_internals.serialization import METADATA

_DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


def read_safetensors(data: memoryview, path: Path | None, destination: Destination) -> Contents:
    import safetensors.torch

    stream = Stream(data)
    (length,) = stream.unpack("<Q")
    limits.check(length, limits.HEADER_BYTES, "bytes of header")
    header = stream.take(length)
    limits.check(header.count(b'"data_offsets"'), limits.TENSORS_IN_A_FILE, "tensors")
    if path is not None and path.is_file():
        opened: Any = safetensors.safe_open
        with opened(path, framework="pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            found = {name: _tensor(file, name, destination.wants_data) for name in names}
    else:
        found = dict(sorted(safetensors.torch.load(data.tobytes()).items()))
        metadata = json.loads(header).get("__metadata__") or {}
    weights = OrderedDict(
        (name, destination.tensor(tensor, borrowed=True)) for name, tensor in found.items()
    )
    if MARK not in metadata:
        return Contents("safetensors", weights, metadata)

    mark = json.loads(metadata[MARK])
    check_mark(mark)
    weights.update({name: weights[kept] for name, kept in mark["tied"].items()})
    vars(weights).update({MARK: mark, METADATA: mark["metadata"]})
    return Contents("safetensors", weights, dict(mark["extras"]))


def _tensor(file: Any, name: str, wants_data: bool) -> Tensor:
    """A view of the mapped file. Making one reads its first page, which an outline need not."""
    outline = None if wants_data else file.get_slice(name)
    if outline is not None and outline.get_dtype() in _DTYPES:
        return torch.empty(outline.get_shape(), dtype=_DTYPES[outline.get_dtype()], device="meta")
    return cast(Tensor, file.get_tensor(name))


def write_safetensors(tensors: Mapping[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    """For contiguous CPU tensors. The library's own `save_file` needs NumPy."""
    import safetensors

    library: Any = safetensors
    described = {}
    for name, tensor in tensors.items():
        common = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
        address, size = tensor.data_ptr(), tensor.nbytes
        if hasattr(library, "TensorSpec"):
            described[name] = library.TensorSpec(**common, data_ptr=address, data_len=size)
        else:
            # Before 0.8 the library takes bytes.
            described[name] = {
                **common,
                "data": bytes((ctypes.c_char * size).from_address(address)),
            }
    try:
        library.serialize_file(described, str(path), metadata=metadata)
    except library.SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(int(code[1]) if code else None, str(error)) from error
