"""What CUDA streams and graphs ask of the code that owns device state."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyhookext import torch_internals
from pyhookext.errors import UnsupportedError

_NOTHING = contextlib.nullcontext()
# Nothing tells us when a graph is gone, and its replays write to whatever lies at these addresses.
_held_for_graphs: set["CudaStreamOrder"] = set()


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded into a CUDA graph, to run at its replays."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_while_capturing(device: torch.device) -> None:
    """State that is made inside a graph would be overwritten by every replay."""
    if is_capturing(device):
        raise UnsupportedError(
            f"Expected pyhookext's state on {device} to exist before a CUDA graph is captured, but "
            "it is first needed inside the capture. Warm up first: with the hooks attached, run "
            "the same work once, including backward() and step(). Call hx.stats outside the graph."
        )


class StreamOrder:
    """Orders the work on one owner's tensors. Only CUDA devices have anything to do."""

    # Whether a CUDA graph has recorded the tensors' addresses.
    captured = False

    @staticmethod
    def on(device: torch.device) -> "StreamOrder":
        """For tensors that are written, so far, by the current stream alone."""
        return CudaStreamOrder(device) if device.type == "cuda" else _IN_ORDER

    def adopt(self, *tensors: Tensor | None) -> None:
        """For tensors of the current stream. Their memory is not reused while another needs it."""

    def release(self, tensor: Tensor | None) -> None:
        """Let go of an adopted tensor."""

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """What is queued inside runs after all earlier work on any stream, and before all later."""
        return _NOTHING


_IN_ORDER = StreamOrder()


@dataclass
class _Users:
    """Streams by their handles."""

    streams: dict[int, torch.cuda.Stream] = field(default_factory=dict)
    # The one that had the tensors to itself last, and those that have waited for it since.
    leader: torch.cuda.Stream | None = None
    caught_up: set[int] = field(default_factory=set)


class CudaStreamOrder(StreamOrder):
    """Only streams wait, never the host. With a single stream, nothing does."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.RLock()
        self._tensors: dict[int, Tensor] = {}
        # A stream inside a capture and one outside cannot wait for each other.
        self._eager, self._recorded = _Users(), _Users()
        stream = torch.cuda.current_stream(device.index)
        if not torch.cuda.is_current_stream_capturing():
            self._eager = _Users({stream.cuda_stream: stream}, stream, {stream.cuda_stream})

    def adopt(self, *tensors: Tensor | None) -> None:
        own = torch.cuda.current_stream(self._device.index).cuda_stream
        with self._lock:
            others = [each for each in self._eager.streams.values() if each.cuda_stream != own]
            for tensor in tensors:
                if tensor is not None:
                    self._tensors[id(tensor)] = tensor
                    for stream in others:
                        tensor.record_stream(stream)

    def release(self, tensor: Tensor | None) -> None:
        with self._lock:
            if not self.captured:
                self._tensors.pop(id(tensor), None)

    def join(self, *borrowed: Tensor | None) -> torch.cuda.Stream | None:
        """Call before a kernel that may run beside those of other streams, and reads `borrowed`.

        Returns the current stream, or None while it is being captured.
        """
        stream = torch_internals.current_cuda_stream(self._device.index)
        capturing = torch.cuda.is_current_stream_capturing()
        users = self._recorded if capturing else self._eager
        if stream.cuda_stream not in users.caught_up:
            with self._lock:
                self._meet(stream, users)
                _wait(stream, users.leader, capturing)
                users.caught_up.add(stream.cuda_stream)
        for tensor in borrowed:
            if tensor is not None and capturing:
                self._tensors[id(tensor)] = tensor
            elif tensor is not None:
                tensor.record_stream(stream)
        return None if capturing else stream

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._device.index)
        capturing = torch.cuda.is_current_stream_capturing()
        users = self._recorded if capturing else self._eager
        with self._lock:
            self._meet(stream, users)
            # All of them, since another thread may have launched long after it joined.
            for other in users.streams.values():
                _wait(stream, other, capturing)
            users.leader, users.caught_up = stream, {stream.cuda_stream}
            yield

    def _meet(self, stream: torch.cuda.Stream, users: _Users) -> None:
        if stream.cuda_stream in users.streams:
            return
        users.streams[stream.cuda_stream] = stream
        if users is self._recorded:
            self.captured = True
            _held_for_graphs.add(self)
        else:
            for tensor in list(self._tensors.values()):
                tensor.record_stream(stream)


def _wait(stream: torch.cuda.Stream, other: torch.cuda.Stream | None, capturing: bool) -> None:
    if other is None or other.cuda_stream == stream.cuda_stream:
        return
    with torch.cuda.stream(other):
        on_the_same_side = torch.cuda.is_current_stream_capturing() == capturing
    if on_the_same_side:
        stream.wait_stream(other)
