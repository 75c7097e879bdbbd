"""Reduces every kind of tensor to the dense ones that the kernels read."""

import torch
from torch import Tensor

from pyhookext import torch_internals
from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.kernels.native import DTYPES, is_plain


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Plain tensors that together hold every element of `tensor` once."""
    if is_plain(tensor):
        return [tensor]
    tensor = torch_internals.local_tensor(tensor).detach()
    if tensor.is_meta or torch_internals.is_fake(tensor):
        raise InvalidTypeError(
            "Expected a tensor with values, but found a meta or fake one. Load its weights first."
        )
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.dtype not in DTYPES:
        fix = "x.abs() or torch.view_as_real(x)" if tensor.is_complex() else "its unpacked values"
        raise InvalidTypeError(
            f"Expected real, integer or bool values, but found {tensor.dtype}. Observe {fix}."
        )
    if tensor.is_nested:
        # A nested tensor can have gaps between its rows, which `values()` would include.
        return [tensor.values()] if tensor.is_contiguous() else list(tensor.unbind())
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.layout is not torch.strided:
        stored = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        return [stored, stored.new_zeros(()).expand(tensor.numel() - stored.numel())]
    if torch_internals.has_own_dispatch(tensor):
        raise InvalidTypeError(
            f"Expected a tensor with memory of its own, but found a {type_name(tensor)}. "
            "Observe the plain tensor that it stands for."
        )
    return [tensor.as_subclass(Tensor)]


def dense_whole(tensor: Tensor) -> Tensor:
    """One plain tensor in which every element has its place, as channels and masks need."""
    if tensor.is_nested:
        raise InvalidTypeError(
            "Expected a tensor with a regular shape, but found a nested one. Pad it and mask that."
        )
    return dense_parts(tensor if tensor.layout is torch.strided else tensor.detach().to_dense())[0]
