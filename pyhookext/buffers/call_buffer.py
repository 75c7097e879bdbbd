"""The last passes of one call of one site, on one shard."""

import math
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext import torch_internals
from pyhookext.buffers.budget import Budget
from pyhookext.devices.sizes import bytes_of
from pyhookext.hooks.passes import Call
from pyhookext.hooks.sites import Site
from pyhookext.hooks.tensors import memory_order
from pyhookext.kernels.ring import Ring


class _InRing(NamedTuple):
    call: Call
    # The shape in memory order, and which dimensions those are if not the usual ones.
    shape: tuple[int, ...]
    order: list[int] | None


class _Copy(NamedTuple):
    """For what a ring cannot hold: a tensor's graph, or an unusual layout."""

    call: Call
    tensor: Tensor
    nbytes: int


class CallBuffer:
    """Pass `n` goes to slot `n % last`, so gradients may arrive in any order."""

    def __init__(self, site: Site, last: int, budget: Budget) -> None:
        self._site, self._last, self._budget = site, last, budget
        self._entries: list[_InRing | _Copy | None] = [None] * last
        self._ring: Ring | None = None
        self._slot = 0
        # Another thread may read while the owner writes its next pass.
        self._lock = threading.Lock()

    def call_in(self, serial: int) -> Call | None:
        entry = self._entries[serial % self._last]
        return entry.call if entry and entry.call.during.serial == serial else None

    def write(self, tensor: Tensor, call: Call, dtype: torch.dtype) -> None:
        """Copy a plain dense tensor into the ring."""
        order = None
        if not tensor.is_contiguous():
            order = memory_order(tensor)
            tensor = tensor.detach().permute(order)
        slot, ring = call.during.serial % self._last, self._ring
        with self._lock:
            if type(self._entries[slot]) is _Copy:
                self._clear(slot)
            if (
                ring is None
                or tensor.numel() > ring.slot_elements
                or dtype is not ring.dtype
                or tensor.device != ring.device
            ):
                self._clear(slot)
                ring = self._make_room(tensor.numel(), dtype, tensor.device)
            try:
                ring.write(tensor, (slot - self._slot) % self._last)
                self._slot = slot
                self._entries[slot] = _InRing(call, tensor.shape, order)
            except KeyboardInterrupt:
                # The device's cursor may or may not have moved, so no slot can be trusted.
                self._free()
                raise

    def hold(self, tensor: Tensor, call: Call, dtype: torch.dtype) -> None:
        """Keep a copy of any tensor, in its graph if it has one."""
        with self._lock:
            self._clear(call.during.serial % self._last)
            self._hold(tensor, call, dtype)

    def make_way_for(self, serial: int) -> None:
        """Let go of the pass that this one displaces, and of its graph."""
        with self._lock:
            self._clear(serial % self._last)

    def read(self, serial: int) -> Tensor | None:
        """A copy that belongs to the caller."""
        with self._lock:
            entry = self._entries[serial % self._last]
            return self._read(entry) if entry and self.call_in(serial) else None

    def close(self) -> None:
        with self._lock:
            self._free()

    def _free(self) -> None:
        for slot in range(self._last):
            self._clear(slot)
        self._drop_ring()

    def _read(self, entry: _InRing | _Copy) -> Tensor:
        if isinstance(entry, _Copy):
            return entry.tensor.clone()
        assert self._ring is not None
        behind = self._slot - entry.call.during.serial
        values = self._ring.read(behind, math.prod(entry.shape)).view(entry.shape)
        if entry.order is None:
            return values
        return values.permute(sorted(range(values.dim()), key=entry.order.__getitem__))

    def _hold(self, tensor: Tensor, call: Call, dtype: torch.dtype) -> None:
        size = bytes_of(torch_internals.local_tensor(tensor)) * dtype.itemsize // tensor.itemsize
        with self._budget.taking(self._site, tensor.device, size):
            copy = tensor.clone() if dtype is tensor.dtype else tensor.to(dtype)
        self._entries[call.during.serial % self._last] = _Copy(call, copy, size)

    def _clear(self, slot: int) -> None:
        entry, self._entries[slot] = self._entries[slot], None
        if isinstance(entry, _Copy):
            self._budget.give_back(entry.tensor.device, entry.nbytes)

    def _make_room(self, count: int, dtype: torch.dtype, device: torch.device) -> Ring:
        ring = self._ring
        if ring is None or (ring.dtype, ring.device) != (dtype, device):
            # After a move, or a change of autocast, the earlier passes leave the old ring.
            for entry in self._entries:
                if ring and isinstance(entry, _InRing):
                    self._hold(self._read(entry), entry.call, ring.dtype)
            self._drop_ring()
            ring = self._ring = Ring(self._last, dtype, device)
        size = self._last * count * dtype.itemsize
        with self._budget.taking(self._site, device, size, replacing=ring.nbytes):
            ring.grow(count)
        return ring

    def _drop_ring(self) -> None:
        if self._ring is not None:
            self._budget.give_back(self._ring.device, self._ring.nbytes)
        self._ring, self._slot = None, 0
