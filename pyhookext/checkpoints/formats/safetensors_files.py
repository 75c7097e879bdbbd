"""Safetensors files, read and written by the `safetensors` library."""

import ctypes
import json
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.formats.contents import MARK, Contents, Destination, check_mark
from pyhookext.checkpoints.formats.streams import Stream
from pyhookext.torch_internals.serialization import METADATA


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
            # These are views of the mapped file: nothing is read until they are used.
            found = {name: file.get_tensor(name) for name in names}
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
        raise OSError(str(error)) from error
