"""Digests of batches and weights. They detect accidents, not forgeries."""

import ctypes
import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext import torch_internals
from pyhookext.errors import InvalidValueError, type_name
from pyhookext.wrappers import plain_names

# A larger tensor is first folded on its own device, at the speed of memory.
_HASHED_WHOLE_BYTES = 2**18
# A prime, so that no pattern of the tensor's own shape lines up with the columns.
_COLUMNS = 2039


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def host_bytes(tensor: Tensor) -> bytes:
    tensor = tensor.cpu().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def fingerprint(value: Any) -> str:
    """Of tensors, arrays, text and numbers in any containers. Other objects count by their type."""
    if isinstance(value, Tensor):
        return _of_tensor(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        text = repr(sorted((str(key), fingerprint(item)) for key, item in value.items()))
    elif isinstance(value, list | tuple):
        text = repr([fingerprint(item) for item in value])
    elif isinstance(value, str | bytes | int | float | complex | torch.dtype | None):
        text = repr(value)
    elif hasattr(value, "tobytes"):
        text = f"{getattr(value, 'shape', '')}{short_digest(value.tobytes())}"
    else:
        text = type_name(value)
    return short_digest(text.encode())


def weights_fingerprint(model: nn.Module) -> str:
    """The same on any device, and under any wrapper that does not shard."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InvalidValueError(
            "Expected a model with weights, but found a lazy layer that has none yet. "
            "Run one batch through the model first."
        )
    state = model.state_dict()
    return fingerprint({name: state[key] for key, name in plain_names(model, state).items()})


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in order, as a vector of bytes that can be viewed as 64-bit words."""
    tensor = tensor.contiguous()
    data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return data.clone() if data.storage_offset() % 8 else data


def _of_tensor(tensor: Tensor) -> str:
    tensor = torch_internals.local_tensor(tensor).detach()
    if tensor.is_nested:
        return fingerprint(tensor.unbind())
    if tensor.is_quantized or tensor.is_mkldnn:
        return fingerprint(tensor.dequantize() if tensor.is_quantized else tensor.to_dense())
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        return fingerprint([tensor.shape, tensor.indices(), tensor.values()])
    label = f"{tensor.dtype}{list(tensor.shape)}".encode()
    if torch_internals.has_own_dispatch(tensor):
        # A quantised weight, say, which keeps its plain tensors as attributes.
        return fingerprint([label, vars(tensor)])
    if tensor.is_meta:
        return short_digest(label)
    data = as_bytes(tensor.resolve_conj().resolve_neg())
    parts = [data]
    if len(data) > _HASHED_WHOLE_BYTES:
        body = len(data) - len(data) % (8 * _COLUMNS)
        table = data[:body].view(torch.int64).view(-1, _COLUMNS)
        parts = [table.sum(0), table.sum(1), data[body:]]
    return short_digest(b"".join([label, *map(host_bytes, parts)]))
