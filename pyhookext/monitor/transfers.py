"""Brings tensors to the host during training, without waiting for their device."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def on_its_way(copy: Tensor) -> Tensor:
    """From CUDA, it holds its values once an `arrival` that was made after it is true."""
    return copy.to("cpu", non_blocking=copy.is_cuda)


def arrival(device: torch.device) -> Tensor | None:
    """A flag that follows the copies on their stream.

    Unlike an event, it can be read while a CUDA graph is captured, and after a device-side error.
    """
    if device.type != "cuda":
        return None
    flag = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
    return flag.copy_(torch.ones((), dtype=torch.bool, device=device), non_blocking=True)


class _Transfer(NamedTuple):
    tensors: list[Tensor]
    arrivals: dict[torch.device, Tensor | None]
    receive: Callable[[list[Tensor]], None]


class Transfers:
    """Delivers in order: from the CPU at once, and from CUDA at the first `poll` after the copy."""

    def __init__(self) -> None:
        self._waiting: deque[_Transfer] = deque()

    def send(self, tensors: Sequence[Tensor], receive: Callable[[list[Tensor]], None]) -> None:
        """The tensors may be written to afterwards, so `receive` must not keep them."""
        devices = {each.device for each in tensors if each.is_cuda}
        waits = bool(devices or self._waiting)
        copies = [x.clone() if waits and x.is_cpu else on_its_way(x) for x in tensors]
        self._waiting.append(_Transfer(copies, {x: arrival(x) for x in devices}, receive))
        self.poll()

    def poll(self) -> None:
        while self._waiting and all(self._waiting[0].arrivals.values()):
            tensors, _, receive = self._waiting.popleft()
            receive(tensors)

    def finish(self) -> None:
        for device in {device for each in self._waiting for device in each.arrivals}:
            torch.cuda.synchronize(device)
        self.poll()

    def drop(self) -> None:
        self._waiting.clear()
