"""Reads the masks that users pass."""

import torch
from torch import Tensor

from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name


def as_bool_mask(mask: Tensor) -> Tensor:
    """A copy in which True keeps a position."""
    if not isinstance(mask, Tensor):
        raise InvalidTypeError(
            f"Expected the mask to be a bool or 0/1 tensor, but found {type_name(mask)}. "
            "Convert it with torch.as_tensor."
        )
    kept = mask != 0
    # An additive mask would be read inside out. Those are floats, so only floats are worth a sync.
    checked = mask.is_floating_point() or (mask.is_cpu and mask.dtype != torch.bool)
    if checked and not bool((kept == mask).all()):
        raise InvalidValueError(
            "Expected a mask of 0 and 1, where 1 keeps a position, but found other values. "
            "For an additive mask pass mask == 0, and for token ids ids != pad_id."
        )
    return kept


def fits(mask: Tensor, tensor: Tensor) -> bool:
    return mask.shape == tensor.shape[: mask.dim()]
