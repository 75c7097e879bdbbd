"""What usually lies behind a NaN or an infinity that a given op makes."""

import torch

from pyhookext.incidents.provenance import Origin

_BY_OP = {
    "log log2 log10 log1p xlogy logit": (
        "A logarithm is -inf at 0 and NaN below. Clamp its argument, or work in logarithms "
        "throughout, as log_softmax and logsigmoid do."
    ),
    "sqrt rsqrt": "A root of a negative number is NaN, and rsqrt is infinite at 0. Clamp first.",
    "pow": "A fractional power of a negative number is NaN, and a negative power of 0 is infinite.",
    "div reciprocal addcdiv": "The divisor is 0. Add an epsilon to it, or clamp it.",
    "exp expm1 exp2": "The exponent is too large. Subtract the maximum first, or use logsumexp.",
    "acos asin atanh acosh": "The argument has left the domain, often by rounding. Clamp it.",
    "nll_loss_forward nll_loss2d_forward": (
        "A mean over no labels is NaN. If every label is ignored, skip the batch, or sum and "
        "divide by a count of at least 1."
    ),
    "mean var std var_mean": "A mean of no elements is NaN, as is the variance of one.",
    "empty empty_like empty_strided new_empty": "This memory was read before it was written.",
    "sqrt_backward rsqrt_backward pow_backward": (
        "The slope of a root is infinite at 0. Add an epsilon under the root, or for a distance "
        "use torch.linalg.vector_norm or torch.cdist, whose gradient is 0 there."
    ),
    "acos_backward asin_backward": "The slope is infinite at 1 and -1. Clamp to just inside them.",
    "log_backward div_backward reciprocal_backward": (
        "The gradient divides by the op's argument, which is 0 or nearly so. Add an epsilon to it."
    ),
}
_HINTS = {op: hint for ops, hint in _BY_OP.items() for op in ops.split()}

_FLOAT16 = (
    "float16 ends at 65,504. Use bfloat16, or run this part in float32, and check why the values "
    "are so large."
)
_OVERFLOW = (
    "The values overflowed. If they have been growing, the run has diverged: lower the learning "
    "rate, or clip the gradients."
)
MASKED_ROW = (
    "Every position of a row is masked, as for a token that sees only padding. Leave one position "
    "of each row unmasked, or mask with torch.finfo(dtype).min in place of -inf."
)
SPOILT_MASK = "0 * inf and inf - inf are NaN. Apply a mask with masked_fill or torch.where."
DISCARDED = (
    "The forward pass discards these values, but their gradient of 0 is multiplied with them. Make "
    "the argument safe before the op, as in op(torch.where(valid, x, 1)), and mask the result too."
)
INPUT = "Look at these samples in the data set, and at the steps that prepare them."
BETWEEN_PARTS = (
    "The model's parts are called one by one, so this came from the data or from the code between "
    "them. hx.explain traces a whole step."
)
WEIGHTS = "Go back to a checkpoint with finite weights, and check how they are loaded or changed."
LOSS = (
    "The loss lies outside the model, so look at it and at its targets. For the op and the line, "
    "run hx.explain(model, lambda: loss_fn(model(x), y).backward()) on this batch."
)
STALE_GRADIENT = "Clear the gradients of the earlier step first, with optimizer.zero_grad()."
EPS_UNDERFLOW = (
    "The optimizer's eps is 0 in the parameters' dtype, so it divides 0 by 0. Keep the parameters "
    "in float32 and use autocast, or use bfloat16, or raise eps to 1e-4."
)
NO_EPS = "The optimizer's eps is 0, so it divides 0 by 0 where a gradient is 0."
OPTIMIZER_STATE = "Go back to a checkpoint in which it is finite."
TARGETS = "The model's output is as usual, so look at the targets, and at the loss."
SPIKE = (
    "If spikes recur, clip the gradients, lower the learning rate, or leave such steps out with "
    "on_spike='skip'."
)
EXPLAIN = "With explain=True the step is replayed, to find the op, the line and the samples."
EXPLAIN_SPIKE = "With explain=True the step's batch is kept, to find the samples."


def for_op(origin: Origin) -> str:
    op, counts = origin.place.op.rstrip("_").removeprefix("foreach_"), origin.counts
    if origin.place.stage == "update":
        return EPS_UNDERFLOW if origin.dtype == torch.float16 and "div" in op else ""
    overflow = "" if counts.nan else _FLOAT16 if origin.dtype == torch.float16 else _OVERFLOW
    # A power overflows more often than it leaves its domain.
    return overflow if op == "pow" and overflow else _HINTS.get(op, overflow)
