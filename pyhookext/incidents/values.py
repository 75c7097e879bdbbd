"""Reads the non-finite values of any tensor that an op may take or return."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext import torch_internals
from pyhookext.kernels.native import DTYPES
from pyhookext.statistics.stats import stats
from pyhookext.torch_internals.tracing import stored_values


class Counts(NamedTuple):
    nan: int = 0
    posinf: int = 0
    neginf: int = 0

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        pairs = zip(self, ("NaN", "+inf", "-inf"), strict=True)
        words = [f"{count:,} {word}" for count, word in pairs if count]
        return " and ".join(words) if len(words) < 3 else "{}, {} and {}".format(*words)

    @property
    def may_be_a_mask(self) -> bool:
        return not (self.nan or self.posinf)


def real_values(value: Any) -> Tensor | None:
    """A strided view of `value`, if that is a tensor that can hold NaN."""
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return None
    if torch_internals.has_own_dispatch(value):
        value = torch_internals.local_tensor(value)
    if value.is_sparse:
        value = stored_values(value)
    if value.layout is not torch.strided or value.is_nested or value.is_meta or not value.numel():
        return None
    if value.is_complex():
        value = torch.view_as_real(value.conj() if value.is_conj() else value)
    return value if value.dtype in DTYPES and not torch_internals.has_own_dispatch(value) else None


def count_nonfinite(value: Any) -> Counts:
    if (values := real_values(value)) is None:
        return Counts()
    found = stats(values, histogram=False)
    return Counts(found.nan, found.posinf, found.neginf)


def is_nonfinite(values: Tensor) -> Tensor:
    # Torch has few ops for 8-bit floats.
    return ~(values.float() if values.element_size() == 1 else values).isfinite()
