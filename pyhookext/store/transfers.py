"""Brings tensors to the host while the model goes on."""

import functools

import torch
from torch import Tensor


class Transfers:
    def __init__(self) -> None:
        self._last_events: dict[torch.device, torch.cuda.Event] = {}

    def start(self, tensor: Tensor) -> Tensor:
        """The host's copy, to be read after `wait`. Nothing may write `tensor` from here on."""
        if not tensor.is_cuda:
            return tensor.cpu()
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        side = _side_stream(tensor.device)
        side.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(side):
            copy.copy_(tensor, non_blocking=True)
        # Or the allocator would hand its memory to the next pass before it has been read.
        tensor.record_stream(side)
        self._last_events[tensor.device] = side.record_event()
        return copy

    def wait(self) -> None:
        for event in self._last_events.values():
            event.synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
