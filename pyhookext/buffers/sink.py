"""Stores each tensor under its pass, shard, site and call."""

import threading
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext.buffers.budget import Budget
from pyhookext.buffers.call_buffer import CallBuffer
from pyhookext.hooks import recomputation
from pyhookext.hooks.passes import Call, Pass, in_replica
from pyhookext.hooks.sink import Sink
from pyhookext.hooks.sites import Site


class Settings(NamedTuple):
    keep_graph: bool
    last: int
    dtype: torch.dtype | None
    max_bytes: int | None


class Stored(NamedTuple):
    call: Call
    buffer: CallBuffer


@dataclass
class _ThreadBuffers:
    """What one thread, or one replica of it, has seen."""

    serial: int = -1
    by_call: dict[tuple[Site, int], CallBuffer] = field(default_factory=dict)
    by_site: dict[Site, list[CallBuffer]] = field(default_factory=dict)
    holding_copies: set[CallBuffer] = field(default_factory=set)


class CaptureSink(Sink):
    def __init__(self, settings: Settings) -> None:
        self._settings, self.keeps_graph = settings, settings.keep_graph
        self._budget = Budget(settings.max_bytes)
        self._threads: dict[tuple[Hashable, int], _ThreadBuffers] = {}
        # The latest passes of the model, from any thread, and of each tap outside the model.
        self._model_passes: deque[Pass] = deque(maxlen=settings.last)
        self._tap_passes: dict[str, deque[Pass]] = {}
        self._newest: dict[Hashable, int] = {}
        self._lock = threading.Lock()
        # Replicas share their hooks, so a capture that one makes in its forward hears them all.
        self._replica = threading.current_thread() if in_replica() else None
        # Sites that a forward pass has read, and will read again if it is recomputed.
        self.read_in_forward: set[Site] = set()
        # Sites whose graph a reentrant checkpoint has cut.
        self.graph_cut: set[Site] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or saved model carries no buffers.
        return CaptureSink, (self._settings,)

    def begin_pass(self, begun: Pass, shard: int) -> None:
        owner, serial = begun
        if self._replica and isinstance(owner, threading.Thread) and owner is not self._replica:
            return
        with self._lock:
            own = self._threads.get((owner, shard))
            if own is None:
                self._forget_ended_threads()
                own = self._threads[owner, shard] = _ThreadBuffers()
            if serial <= own.serial:
                return
            own.serial = serial
            # Replicas report the same pass, and a slow one may be a whole pass behind.
            if serial > self._newest.get(owner, -1):
                self._newest[owner] = serial
                passes = self._model_passes
                if isinstance(owner, str):
                    passes = self._tap_passes.setdefault(owner, deque(maxlen=self._settings.last))
                passes.append(begun)
        for buffer in list(own.holding_copies):
            buffer.make_way_for(serial)

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        owner, serial = call.during
        own = self._threads.get((owner, call.shard))
        if own is None or serial <= own.serial - self._settings.last:
            return  # Another replica's, or the gradient of a pass that is too old to keep.
        buffer = own.by_call.get((site, call.number)) or self._new_buffer(own, site, call.number)
        in_graph = self.keeps_graph and self._keeps_graph_of(site, tensor)
        if not in_graph and _fits_a_ring(tensor):
            buffer.write(tensor, call, self._dtype_for(tensor))
        else:
            own.holding_copies.add(buffer)
            buffer.hold(tensor if in_graph else tensor.detach(), call, self._dtype_for(tensor))

    def record_recomputed(self, site: Site, tensor: Tensor) -> None:
        if site in self.read_in_forward:
            source = tensor if self.keeps_graph else tensor.detach()
            recomputation.keep_value(
                (id(self), site), source.to(self._dtype_for(tensor), copy=True)
            )

    def recomputed(self, site: Site) -> list[Tensor]:
        """Each call's value, from the checkpoint that is being recomputed."""
        return recomputation.kept_values((id(self), site))

    def passes_of(self, name: str) -> list[Pass]:
        """Those that can still be read, oldest first."""
        with self._lock:
            return list(self._tap_passes.get(name, self._model_passes))

    def is_outside_tap(self, name: str) -> bool:
        return name in self._tap_passes

    def recorded_sites(self) -> set[Site]:
        return {site for own in list(self._threads.values()) for site in list(own.by_site)}

    def find(self, site: Site, during: Pass) -> Iterator[Stored]:
        for (owner, _), own in list(self._threads.items()):
            for buffer in list(own.by_site.get(site, ())) if owner == during.owner else ():
                if call := buffer.call_in(during.serial):
                    yield Stored(call, buffer)

    def _new_buffer(self, own: _ThreadBuffers, site: Site, number: int) -> CallBuffer:
        buffer = own.by_call[site, number] = CallBuffer(site, self._settings.last, self._budget)
        own.by_site.setdefault(site, []).append(buffer)
        return buffer

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        wanted = self._settings.dtype
        return wanted if wanted is not None and tensor.is_floating_point() else tensor.dtype

    def _keeps_graph_of(self, site: Site, tensor: Tensor) -> bool:
        if tensor.is_floating_point() and recomputation.graph_comes_later():
            self.graph_cut.add(site)
        else:
            self.graph_cut.discard(site)
        return tensor.requires_grad and torch.is_grad_enabled()

    def _forget_ended_threads(self) -> None:
        readable = {each.owner for each in self._model_passes}
        for key in list(self._threads):
            owner = key[0]
            if isinstance(owner, threading.Thread) and not (owner.is_alive() or owner in readable):
                self._newest.pop(owner, None)
                for buffer in self._threads.pop(key).by_call.values():
                    buffer.close()


def _fits_a_ring(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )
