"""How two tensors differ, from one pass over both."""

import math
from functools import cached_property

import torch
from torch import Tensor

from pyhookext.errors import InvalidTypeError, InvalidValueError
from pyhookext.kernels import backends, native
from pyhookext.kernels.difference_in_torch import WORDS, Record, difference_in_torch
from pyhookext.kernels.streams import CudaStreamOrder, StreamOrder
from pyhookext.kernels.workspace import workspace_for


class Difference:
    """Figures over the places where both tensors are finite. They reach the host when first read.

    With no such place, the floats are 0 and `max_index` is -1.
    """

    def __init__(self, words: Tensor) -> None:
        self._words, self._streams = words, StreamOrder.on(words.device)

    @cached_property
    def _record(self) -> Record:
        with self._streams.exclusive():
            return Record.read(self._words)

    @property
    def count(self) -> int:
        return self._record.finite

    @property
    def mismatched_nonfinite(self) -> int:
        """The places where one is NaN, inf or -inf, and the other is not the same of these."""
        return self._record.mismatched

    @property
    def mean_a(self) -> float:
        return self._record.mean_a

    @property
    def mean_b(self) -> float:
        return self._record.mean_b

    @property
    def norm_a(self) -> float:
        return math.sqrt(self.count) * math.hypot(self.mean_a, self._record.spread_a)

    @property
    def norm_b(self) -> float:
        return math.sqrt(self.count) * math.hypot(self.mean_b, self._record.spread_b)

    @property
    def norm_difference(self) -> float:
        return math.sqrt(self.count) * self._record.rms_difference

    @property
    def correlation(self) -> float:
        """Pearson's, or 0 if either tensor is constant."""
        return min(max(self._record.correlation, -1.0), 1.0)

    @property
    def max_difference(self) -> float:
        return self._record.max_difference

    @property
    def max_index(self) -> int:
        """The first place of `max_difference`, as a flat row-major index."""
        return self._record.max_index if self.count else -1


def difference(a: Tensor, b: Tensor) -> Difference:
    """Compares two dense tensors of one shape and device, with any real dtypes and strides.

    Values are read as float64, so integers past 2^53 are rounded.
    """
    if a.shape != b.shape or a.device != b.device:
        raise InvalidValueError(
            f"Expected two tensors of one shape and device, but found {tuple(a.shape)} on "
            f"{a.device} and {tuple(b.shape)} on {b.device}. Reshape or move one of them."
        )
    if a.dtype not in native.DTYPES or b.dtype not in native.DTYPES:
        raise InvalidTypeError(
            f"Expected real, integer or bool values, but found {a.dtype} and {b.dtype}. "
            "Use torch.view_as_real on complex values, and dequantize() on quantised ones."
        )
    if a.numel() == 0:
        return Difference(torch.zeros(WORDS, dtype=torch.int64, device="cpu"))
    if not backends.is_native(a.device):
        return Difference(difference_in_torch(a, b))
    words = torch.empty(WORDS, dtype=torch.int64, device=a.device)
    streams = StreamOrder.on(a.device)
    stream = streams.join() if isinstance(streams, CudaStreamOrder) else None
    native.difference(a, b, words, workspace_for(a.device, stream) if a.is_cuda else None)
    return Difference(words)
