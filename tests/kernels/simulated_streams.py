"""CUDA's streams, simulated on CPU tensors, with a detector for work that is not ordered."""

import contextlib
import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyhookext.kernels import streams, workspace


class Stream:
    _handles = itertools.count(1)

    def __init__(self):
        self.cuda_stream, self.capturing, self.waits = next(self._handles), False, 0
        # How many ops of each stream have finished before this one's next begins.
        self.clock = Counter()

    def wait_stream(self, other):
        assert self.capturing == other.capturing, "a wait crosses the boundary of a capture"
        self.clock |= other.clock
        self.waits += 1


class Access(NamedTuple):
    stream: Stream
    time: int
    # The CUDA kernel of `accumulate` may run beside itself, except in one workspace.
    kind: str


class Gpu(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.current, self.faults = Stream(), []
        self._accesses, self._known_to = defaultdict(list), {}
        self._storages = []  # Kept, so that no address is used twice.
        monkeypatch.setattr(streams.StreamOrder, "on", streams.CudaStreamOrder)
        monkeypatch.setattr(streams, "is_capturing", lambda device: self.current.capturing)
        monkeypatch.setattr(streams, "_held_for_graphs", set())
        monkeypatch.setattr(workspace, "_by_stream", {})
        monkeypatch.setattr(torch.cuda, "current_stream", lambda index: self.current)
        monkeypatch.setattr(torch.cuda, "stream", self.on)
        monkeypatch.setattr(
            torch.cuda, "is_current_stream_capturing", lambda: self.current.capturing
        )
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *args: self._record(*args))

    @contextlib.contextmanager
    def on(self, stream):
        earlier, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = earlier

    @contextlib.contextmanager
    def capturing(self, stream, *forks):
        """Like torch.cuda.graph, it begins by waiting for the device."""
        self._accesses.clear()
        for each in (stream, *forks):
            each.capturing = True
        try:
            with self.on(stream):
                yield
        finally:
            for each in (stream, *forks):
                each.capturing = False
            self._accesses.clear()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.is_view:
            return result
        self.current.clock[self.current] += 1
        for parameter, value in zip(op._schema.arguments, args, strict=False):
            kind = "write" if parameter.alias_info and parameter.alias_info.is_write else "read"
            if kind == "write" and "accumulate" in str(op) and parameter.name != "workspace":
                kind = "add"
            # These take only the dtype and device of their argument.
            for address in [] if "new_" in str(op) else self._addresses(value):
                self._access(address, kind, op)
        for address in self._addresses(result):
            if address not in self._known_to:
                self._known_to[address] = {self.current}
                self._access(address, "write", op)
        return result

    def _addresses(self, value):
        storages = [x.untyped_storage() for x in tree_leaves(value) if isinstance(x, torch.Tensor)]
        self._storages += storages
        return [each.data_ptr() for each in storages if each.nbytes()]

    def _record(self, tensor, stream):
        for address in self._addresses(tensor):
            self._known_to.get(address, set()).add(stream)

    def _access(self, address, kind, op):
        stream = self.current
        for earlier in self._accesses[address]:
            harmless = kind == earlier.kind != "write"
            if not harmless and stream.clock[earlier.stream] < earlier.time:
                self.faults.append(f"{op} may run beside an earlier {earlier.kind}")
        if stream not in self._known_to.get(address, [stream]) and not stream.capturing:
            self.faults.append(f"{op} uses memory that may be reused under it")
        self._accesses[address].append(Access(stream, stream.clock[stream], kind))
