"""Tensors from what torch pickles for them. Every layout is checked against its storage."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import FormatError
from pyhookext.checkpoints.formats.destination import over
from pyhookext.checkpoints.placeholders import Placeholder
from pyhookext.torch_internals.serialization import rebuild_quantized

_QUANTIZED_BITS = {torch.qint32: 32, torch.qint8: 8, torch.quint8: 8}
_QUANTIZED_BITS |= {torch.quint4x2: 4, torch.quint2x4: 2}
# Every other storage class is named as its dtype is.
_DTYPE_NAMES = {"char": "int8", "byte": "uint8", "untyped": "uint8"}
_DTYPE_NAMES |= {"complexfloat": "complex64", "complexdouble": "complex128"}
_LAYOUTS = {str(each): each for each in vars(torch).values() if type(each) is torch.layout}


@dataclasses.dataclass(eq=False)
class Storage:
    """Not a tuple, so that a pickle cannot make one up."""

    data: UntypedStorage
    dtype: torch.dtype
    most_bytes: int

    def part(self, offset: int, count: int) -> "Storage":
        """Torch before 0.4 saved storages that were views of others."""
        view = strided(self, offset, (count,), (1,))
        data: Any = UntypedStorage(view.nbytes, device="meta")
        if not view.is_meta:
            data = self.data[offset * view.itemsize :][: view.nbytes]
        return Storage(data, self.dtype, self.most_bytes)


def storage_dtype(storage_class: Placeholder) -> torch.dtype:
    name = storage_class.type_name.rpartition(".")[2].removesuffix("Storage").lower()
    if not isinstance(dtype := vars(torch).get(_DTYPE_NAMES.get(name, name)), torch.dtype):
        raise FormatError(f"It has tensors of the kind {name[:60]!r}, which this torch lacks.")
    return dtype


def check_shape(shape: Sequence[int]) -> None:
    limits.check(len(shape), limits.DIMENSIONS, "dimensions in a tensor")
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError("a tensor's shape or strides are not sizes")


def _check_layout(
    storage: Storage, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> None:
    for sizes in (shape, strides, (offset,)):
        check_shape(sizes)
    count = math.prod(shape)
    limits.check(count * dtype.itemsize, storage.most_bytes, "bytes in a tensor")
    bits = _QUANTIZED_BITS.get(dtype, 8 * dtype.itemsize)
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if count and (last + 1) * bits > 8 * storage.data.nbytes():
        raise ValueError(f"a tensor of shape {tuple(shape)} reaches past the end of its data")


def strided(
    storage: Storage | None,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype | None = None,
    flags: dict[str, bool] | None = None,
) -> Tensor:
    if storage is None:
        # An empty tensor of torch before 0.4.
        return torch.empty(0, device="cpu")
    if not isinstance(storage, Storage) or (dtype or storage.dtype) in _QUANTIZED_BITS:
        raise ValueError("a tensor has no storage, or no scale")
    dtype = dtype or storage.dtype
    _check_layout(storage, dtype, offset, shape, strides)
    tensor = over(storage.data, dtype, offset, tuple(shape), tuple(strides))
    if flags and flags.get("conj"):
        tensor = tensor.conj_physical()
    return -tensor if flags and flags.get("neg") else tensor


def _with_flags(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    return strided(storage, offset, shape, strides, None, *rest[2:3])


def _quantized(
    storage: Storage, offset: int, shape: Any, strides: Any, scheme: Any, *_: Any
) -> Any:
    _check_layout(storage, storage.dtype, offset, shape, strides)
    if storage.data.device.type == "meta":
        return _without_data(torch.int32 if storage.dtype == torch.qint32 else torch.int8, shape)
    if scheme[3:] and not len(scheme[1]) == len(scheme[2]) == shape[scheme[3]]:
        raise ValueError("a quantized tensor has the wrong number of scales")
    return rebuild_quantized(storage.data, storage.dtype, offset, shape, strides, scheme)


def _sparse(layout: torch.layout, parts: tuple[Any, ...]) -> Tensor:
    *indices, values, shape = parts[:3] if layout == torch.sparse_coo else parts
    check_shape(shape)
    if not all(isinstance(part, Tensor) for part in (*indices, values)):
        raise ValueError("a sparse tensor has no data")
    if values.is_meta:
        return _without_data(values.dtype, shape)
    options: dict[str, Any] = {"check_invariants": True, "device": values.device}
    if layout == torch.sparse_coo:
        coalesced = parts[3] if len(parts) > 3 else None
        return torch.sparse_coo_tensor(indices[0], values, shape, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


def _without_data(dtype: torch.dtype, shape: Sequence[int], *_: Any) -> Tensor:
    check_shape(shape)
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _size(sizes: Sequence[int] = ()) -> torch.Size:
    limits.check(len(sizes), limits.DIMENSIONS, "dimensions in a shape")
    return torch.Size(sizes)


def _first(data: Any, *_: Any) -> Any:
    return data


# Gradients and backward hooks are left behind: what comes back is data.
BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": lambda *parts: strided(*parts[:4]),
    "torch._utils._rebuild_tensor_v2": _with_flags,
    "torch._utils._rebuild_tensor_v3": lambda *parts: strided(*parts[:4], *parts[6:]),
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_meta_tensor_no_storage": _without_data,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _first,
    "torch._utils._rebuild_wrapper_subclass": lambda kind, *_: Placeholder(kind.type_name, ()),
    "torch.serialization._get_layout": lambda name: _LAYOUTS.get(name, torch.strided),
    "torch.Size": _size,
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.jit._pickle.build_{of}list": _first for of in ("int", "double", "bool", "tensor")},
}
