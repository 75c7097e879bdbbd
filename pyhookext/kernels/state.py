"""The fixed-size, mergeable state that one pass over a tensor updates."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.kernels.binning import Binning


@dataclass(frozen=True, eq=False)
class State:
    """Both tensors are int64, on one device. All zeros is the empty state."""

    words: Tensor
    counters: Tensor | None
    binning: Binning | None
    real: torch.dtype = torch.float64

    @classmethod
    def empty(cls, device: torch.device, binning: Binning | None) -> "State":
        # A state that is made under inference mode must stay writable outside it.
        with torch.inference_mode(False):
            words = torch.zeros(moments.WORDS, dtype=torch.int64, device=device)
            counters = words.new_zeros(binning.n + 2) if binning else None
        return cls(words, counters, binning, moments.real_dtype(device))

    @property
    def moments(self) -> moments.Moments:
        return moments.unpack(self.words, self.real)

    def copy(self) -> "State":
        counters = None if self.counters is None else self.counters.clone()
        return replace(self, words=self.words.clone(), counters=counters)

    def to_host(self) -> "State":
        words = self.words.cpu()
        if self.real != torch.float64:
            words = moments.pack(moments.unpack(words, self.real))
        return State(words, None if self.counters is None else self.counters.cpu(), self.binning)

    def __add__(self, other: "State") -> "State":
        """Stays on the device that both are on; states from two devices meet on the host."""
        if self.words.device != other.words.device:
            return self.to_host() + other.to_host()
        words = moments.pack(moments.merged(self.moments, other.moments), self.real)
        if self.counters is None or other.counters is None:
            return replace(self, words=words)
        return replace(self, words=words, counters=self.counters + other.counters)
