"""The precisions that a model computes in, from the finest to the coarsest."""

from typing import NamedTuple

import torch

from pyhookext.errors import InvalidValueError


class Precision(NamedTuple):
    """The greater of two is the coarser."""

    epsilon: float
    name: str

    @property
    def dtype(self) -> torch.dtype:
        """In which a model rounds about as much. For int8 it also quantises."""
        return {FLOAT16: torch.half, BFLOAT16: torch.bfloat16, FLOAT8: torch.bfloat16}.get(
            self, torch.float32
        )

    @property
    def is_quantised(self) -> bool:
        return self in (INT8, FLOAT8)


# There is nothing finer to measure float64's rounding with, so it gets a wide allowance.
FLOAT64 = Precision(2.0**-42, "float64")
FLOAT32 = Precision(2.0**-23, "float32")
FLOAT16 = Precision(2.0**-10, "float16")
TF32 = Precision(2.0**-10, "tf32")
BFLOAT16 = Precision(2.0**-7, "bfloat16")
# Quantised activations get 7 of the 8 bits.
INT8 = Precision(2.0**-6, "int8")
FLOAT8 = Precision(2.0**-3, "float8")
# Of integers, and of nothing at all.
EXACT = Precision(0.0, "exact")

_BY_DTYPE = {
    **dict.fromkeys((torch.float64, torch.complex128), FLOAT64),
    **dict.fromkeys((torch.float32, torch.complex64), FLOAT32),
    **dict.fromkeys((torch.float16, torch.complex32), FLOAT16),
    torch.bfloat16: BFLOAT16,
    **dict.fromkeys((torch.qint8, torch.quint8), INT8),
}


def precision_of(dtype: torch.dtype) -> Precision:
    return _BY_DTYPE.get(dtype, FLOAT8 if dtype.is_floating_point else EXACT)


def checked_precision(dtype: object) -> Precision:
    if dtype is None:
        return EXACT
    if dtype is torch.int8:
        return INT8
    if isinstance(dtype, torch.dtype) and precision_of(dtype) != EXACT:
        return precision_of(dtype)
    raise InvalidValueError(
        f"Expected precision to be a float dtype, torch.int8 or None, but found {dtype!r}."
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
