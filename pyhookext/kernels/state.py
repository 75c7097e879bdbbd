"""The fixed-size, mergeable state that one pass over a tensor updates."""

from dataclasses import InitVar, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.kernels.binning import Binning
from pyhookext.kernels.streams import StreamOrder, refuse_while_capturing


def zero_words(device: torch.device, *shape: int) -> Tensor:
    refuse_while_capturing(device)
    if not torch.is_inference_mode_enabled():
        return torch.zeros(shape, dtype=torch.int64, device=device)
    # State that is made under inference mode must stay writable outside it.
    with torch.inference_mode(False):
        return zero_words(device, *shape)


@dataclass(frozen=True, eq=False)
class State:
    """The tensors are int64, on one device. All zeros is the empty state."""

    words: Tensor
    counters: Tensor | None
    binning: Binning | None
    real: torch.dtype = torch.float64
    # One record of moments per channel.
    channels: Tensor | None = None
    # The order of a site table that the state is part of. `replace` does not pass it on.
    part_of: InitVar[StreamOrder | None] = None
    streams: StreamOrder = field(init=False, repr=False)

    def __post_init__(self, part_of: StreamOrder | None) -> None:
        object.__setattr__(self, "streams", part_of or StreamOrder.on(self.words.device))
        self.streams.adopt(self.words, self.counters, self.channels)

    def __reduce__(self) -> tuple[Any, ...]:
        self._await_writes()
        return State, (self.words, self.counters, self.binning, self.real, self.channels)

    @classmethod
    def empty(
        cls, device: torch.device, binning: Binning | None, channels: int | None = None
    ) -> "State":
        return cls(
            zero_words(device, moments.WORDS),
            zero_words(device, binning.n + 2) if binning else None,
            binning,
            moments.real_dtype(device),
            None if channels is None else zero_words(device, channels, moments.WORDS),
        )

    @classmethod
    def from_bytes(cls, memory: bytearray, binning: Binning | None) -> "State":
        """From the words of bare moments, and the counters after them."""
        words = torch.frombuffer(memory, dtype=torch.int64)
        return cls(words[: moments.WORDS], words[moments.WORDS :] if binning else None, binning)

    @property
    def moments(self) -> moments.Moments:
        return moments.unpack(self.words, self.real)

    def to_host(self) -> "State":
        self._await_writes()
        return State(
            moments.as_float64(self.words.cpu(), self.real),
            None if self.counters is None else self.counters.cpu(),
            self.binning,
            torch.float64,
            None if self.channels is None else moments.as_float64(self.channels.cpu(), self.real),
        )

    def read_moments(self) -> tuple[Any, ...]:
        """The fields as numbers. The histogram and the channels stay where they are."""
        self._await_writes()
        return moments.unpack_to_numbers(moments.as_float64(self.words.cpu(), self.real))

    def __add__(self, other: "State") -> "State":
        """Stays on the device that both are on; states from two devices meet on the host.

        The sum has channels only if both have equally many.
        """
        if self.words.device != other.words.device:
            return self.to_host() + other.to_host()
        self._await_writes()
        other._await_writes()
        words = moments.merged_words(self.words, other.words, self.real)
        counters = channels = None
        if self.counters is not None and other.counters is not None:
            counters = self.counters + other.counters
        ours, theirs = self.channels, other.channels
        if ours is not None and theirs is not None and ours.shape == theirs.shape:
            channels = moments.merged_words(ours, theirs, self.real)
        return replace(self, words=words, counters=counters, channels=channels)

    def _await_writes(self) -> None:
        with self.streams.exclusive():
            pass
