"""Recognises a module by its weights, under any name, layout or 16-bit rounding."""

import torch
from torch import Tensor, nn

from pyhookext.torch_internals import has_own_dispatch

Fingerprint = tuple[int, int]
_CHUNK = 2**20


def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """The dense float parameters and buffers that are not a child's."""
    named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {
        name: each.detach()
        for name, each in named
        if each.is_floating_point() and each.layout is torch.strided and not has_own_dispatch(each)
    }


def main_weight(module: nn.Module) -> Tensor | None:
    return max(own_weights(module).values(), key=Tensor.numel, default=None)


def common_dtype(*models: nn.Module) -> torch.dtype:
    """The 16 bits in which equal weights of these models are equal."""
    has_half = any(x.dtype is torch.half for model in models for x in model.parameters())
    return torch.half if has_half else torch.bfloat16


def fingerprint(weight: Tensor, dtype: torch.dtype) -> Fingerprint:
    """The same for the same numbers in any order."""
    rows = (
        weight.split(max(_CHUNK * len(weight) // max(weight.numel(), 1), 1))
        if weight.dim()
        else [weight]
    )
    return weight.numel(), sum(int(each.to(dtype).view(torch.int16).sum()) for each in rows)
