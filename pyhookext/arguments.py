"""Checks that several public functions share."""

from typing import Any

import torch

from pyhookext.errors import InvalidTypeError, InvalidValueError


def whole_number(name: str, value: Any, least: int) -> int:
    """Takes 2e9 too, which is how people write a number of bytes."""
    integral = isinstance(value, float) and value.is_integer()
    if isinstance(value, bool) or not (integral or hasattr(value, "__index__")):
        raise InvalidTypeError(f"Expected {name} to be a whole number, but found {value!r}.")
    if value < least:
        raise InvalidValueError(f"Expected {name} to be at least {least}, but found {value!r}.")
    return int(value)


def float_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        return dtype
    raise InvalidTypeError(
        f"Expected dtype to be a float type such as torch.bfloat16, or None, but found {dtype!r}."
    )


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise InvalidTypeError(
            f"Expected a torch.optim.Optimizer, but found {type(optimizer).__name__}. "
            "Pass the optimizer itself."
        )
