"""What people write without this library."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm


def mean_norm_histc(x: Tensor) -> tuple[Tensor, ...]:
    return x.mean(), x.norm(), torch.histc(x)


def same_moments(x: Tensor, dims: list[int] | None = None) -> tuple[Tensor, ...]:
    """Every count and float of `Stats`, over the finite elements along `dims`, with no sync."""
    dims = dims or list(range(x.dim()))
    finite = x.isfinite()
    cleaned = x.where(finite, 0)
    count = finite.sum(dims, keepdim=True)
    mean = cleaned.sum(dims, keepdim=True) / count
    return (
        x.isnan().sum(dims),
        x.isposinf().sum(dims),
        x.isneginf().sum(dims),
        (x == 0).sum(dims),
        mean,
        vector_norm((x - mean).where(finite, 0), dim=dims, keepdim=True) / (count - 1).sqrt(),
        x.where(finite, math.inf).amin(dims),
        x.where(finite, -math.inf).amax(dims),
        cleaned.abs().sum(dims),
        vector_norm(cleaned, dim=dims),
    )


def same_figures(x: Tensor) -> tuple[Tensor, ...]:
    """Those and the same logarithmic histogram, which torch counts faster than `histc`."""
    keys = (x.float().view(torch.int32).flatten() >> 18) & 0x3FFF
    return *same_moments(x), torch.bincount(keys, minlength=2**14)


def same_difference(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """Every figure of `Difference`, in the tensors' own precision, with no sync."""
    finite = a.isfinite() & b.isfinite()
    agree = finite | (a == b) | (a.isnan() & b.isnan())
    a, b, count = a.where(finite, 0), b.where(finite, 0), finite.sum()
    mean_a, mean_b, gaps = a.sum() / count, b.sum() / count, (a - b).abs()
    x, y = (a - mean_a).where(finite, 0), (b - mean_b).where(finite, 0)
    correlation = x.dot(y) / (x.norm() * y.norm())
    norms = a.norm(), b.norm(), gaps.norm()
    return count, (~agree).sum(), mean_a, mean_b, *norms, correlation, *gaps.max(0)


def hook_leaves(model: nn.Module, see: Callable[[Tensor], Any], gradients: bool = False) -> None:
    def see_gradient(gradient: Tensor) -> None:
        see(gradient)

    def hook(module: nn.Module, args: Any, output: Any) -> None:
        see(output.detach())
        if gradients and output.requires_grad:
            output.register_hook(see_gradient)

    for module in model.modules():
        if not any(module.children()):
            module.register_forward_hook(hook)
