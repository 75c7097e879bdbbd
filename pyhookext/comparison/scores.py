"""How far a tensor is from the truth, beside how far rounding alone would put it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.comparison.precision import EXACT, FLOAT32, FLOAT64, Precision
from pyhookext.kernels.difference import difference

# -1e4 in bfloat16: the least negative number with which models mask a score.
_MASK = -9984
# A token counts as at most this many median ones, or a few outliers would hide all others.
_LARGEST_TOKEN = 4
# So much rounding comes from a few tokens, as when one changes its expert. The rest then decide.
_BROKEN_TIE, _MANY_TOKENS = 0.02, 8


class Score(NamedTuple):
    error: float
    expected: float
    precision: Precision
    max_difference: float = 0.0
    place: tuple[int, ...] = ()
    # The places where one is NaN or infinite, and the other is not the same.
    nonfinite: int = 0
    # By what the candidate is the truth multiplied, if that is all that is wrong.
    factor: float | None = None
    # Whether it seems to hold the right numbers in other places.
    reordered: bool = False

    @property
    def ratio(self) -> float:
        return self.error / self.expected if self.expected else math.inf if self.error else 0.0


def score(
    found: Tensor,
    truth: Tensor,
    rounded: Tensor | None,
    precision: Precision,
    *,
    exact: bool = True,
) -> Score:
    """`rounded` is the reference's in `precision`. Unless `exact`, the truth was rounded too."""
    tensors = [x.to(truth.device).reshape(truth.shape) for x in (found, rounded) if x is not None]
    if not truth.is_floating_point():
        # Rounding decides a near tie, such as which expert a token goes to.
        shares = [int((each != truth).sum()) / truth.numel() for each in tensors]
        return Score(shares[0], max([precision.epsilon, *shares[1:]]), precision)

    truth, *tensors = _evened(truth, *tensors)
    ours, *others = (difference(each, truth) for each in tensors)
    size = ours.norm_b or ours.norm_a or 1
    least = _least_rounding(
        precision, truth.numel(), exact and (bool(others) or precision <= FLOAT64)
    )
    expected = max([least, *(each.norm_difference / size for each in others)])
    error = math.inf if ours.mismatched_nonfinite else ours.norm_difference / size
    if (
        others
        and expected > _BROKEN_TIE
        and truth.numel() >= _MANY_TOKENS * truth.shape[-1:].numel()
    ):
        typical, rounding = (_median_error(each, truth) for each in tensors)
        if typical * expected > error * (rounding := max(rounding, least)):
            error, expected = typical, rounding
    factor = math.copysign(ours.norm_a / size, ours.correlation)
    is_scaled = abs(ours.correlation) > 1 - min(error, 1) ** 2 / 200 and truth.numel() > 8
    is_scaled &= abs(ours.mean_a - factor * ours.mean_b) * ours.count**0.5 < error * size / 10
    moved = max(abs(ours.norm_a - ours.norm_b), abs(ours.mean_a - ours.mean_b) * ours.count**0.5)
    place = _unravelled(max(ours.max_index, 0), truth.shape)
    return Score(
        error,
        expected,
        precision,
        ours.max_difference,
        place,
        ours.mismatched_nonfinite,
        factor if is_scaled else None,
        moved < size * expected and error > 0.3,
    )


def _least_rounding(precision: Precision, size: int, measured: bool) -> float:
    if precision == EXACT:
        return 0.0
    # A few numbers can be right by luck, and sums are in float32 at least.
    summed = min(precision, FLOAT32).epsilon
    if measured:
        return max(precision.epsilon / 4, summed * 16 / size * (size < 64))
    return max(precision.epsilon / 2, summed * max(4, 16 / size))


def _evened(truth: Tensor, *others: Tensor) -> list[Tensor]:
    """Without the scores that all mask, and with outsized tokens scaled down."""
    tensors = [truth, *others]
    norms = _token_norms(truth)
    if not norms.max() < -_MASK:
        low = truth <= _MASK
        if low.any() and not (~low & (truth < _MASK / 10)).any() and not low.all():
            tensors = [each.masked_fill(low & (each <= _MASK), 0) for each in tensors]
            norms = _token_norms(tensors[0])
    most = _LARGEST_TOKEN * norms.nanmedian()
    if truth.dim() in (2, 3) and truth.shape[-1] > 8 and 0 < most < norms.max() < math.inf:
        scales = (most / norms).clamp_max(1)
        tensors = [each * scales for each in tensors]
    return tensors


def _median_error(found: Tensor, truth: Tensor) -> float:
    return float((_token_norms(found - truth) / _token_norms(truth)).nanmedian())


def _token_norms(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype if tensor.itemsize > 1 else torch.half, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(tensor.to(dtype), dim=-1, keepdim=True)
    return norms


def _unravelled(index: int, shape: torch.Size) -> tuple[int, ...]:
    return tuple(index // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))
