"""A mask that follows its batch to DataParallel's replicas, and to other devices."""

import torch
from torch import Tensor


class Mask:
    def __init__(self, kept: Tensor) -> None:
        self._kept = kept
        self._parts: dict[tuple[int, int, int], Mask] = {}
        self._copies = {kept.device: kept}

    def part(self, shard: int, shards: int, dim: int) -> "Mask":
        """What goes with one replica's share of the batch."""
        if dim >= self._kept.dim():
            return self
        key = shard, shards, dim
        if key not in self._parts:
            parts = self._kept.chunk(shards, dim)
            self._parts[key] = Mask(parts[shard]) if len(parts) == shards else self
        return self._parts[key]

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            # A copy to the host must have arrived before a CPU kernel reads it.
            self._copies[device] = self._kept.to(device, non_blocking=device.type != "cpu")
        return self._copies[device]
