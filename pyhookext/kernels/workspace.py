"""The scratch memory of a CUDA kernel's reduction across blocks (csrc/cuda/kernels.h)."""

import torch
from torch import Tensor

from pyhookext.kernels import native

_by_stream: dict[tuple[torch.device, int], Tensor] = {}


def workspace_for(device: torch.device, stream: torch.cuda.Stream | None) -> Tensor:
    """`stream` is the current one, or None while a graph is being captured.

    Graphs may replay on any streams at once, so there each call has a temporary of its own.
    """
    if stream is None:
        return new_workspace(device)
    key = device, stream.cuda_stream
    if key not in _by_stream:
        _by_stream.setdefault(key, new_workspace(device))
    return _by_stream[key]


def new_workspace(device: torch.device) -> Tensor:
    assert native.extension is not None
    with torch.inference_mode(False):
        words = torch.empty(native.extension.workspace_words, dtype=torch.int64, device=device)
        words[: native.extension.ticket_words].zero_()
    return words
