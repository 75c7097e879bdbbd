"""`compare`: checks its arguments, and gathers the verdict."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from pyhookext.arguments import whole_number
from pyhookext.comparison.alignment import Alignment, Options
from pyhookext.comparison.blame import Blame
from pyhookext.comparison.end_to_end import EndToEnd
from pyhookext.comparison.model_runner import ModelRunner
from pyhookext.comparison.precision import checked_precision
from pyhookext.comparison.recast import Recipe, roundings
from pyhookext.comparison.refinement import refine
from pyhookext.comparison.result import Comparison
from pyhookext.comparison.tensor_cache import TensorCache
from pyhookext.comparison.verdict import verdict
from pyhookext.errors import InvalidTypeError, InvalidValueError
from pyhookext.incidents.isolation import unnoticed

THRESHOLD = 8.0


def compare(
    reference: nn.Module,
    candidate: nn.Module,
    inputs: Any,
    *,
    backward: bool = False,
    promote: bool = False,
    pairs: Mapping[str, str] | None = None,
    threshold: float | None = None,
    candidate_inputs: Any = None,
    precision: torch.dtype | None = None,
    max_bytes: int = 2**31,
) -> Comparison:
    """Whether two models differ by more than rounding, and if so, which module is wrong.

        result = hx.compare(original, port, tokens)
        print(result)

    `inputs` is a tensor, a tuple of arguments or a dict of keyword arguments, and
    `candidate_inputs` serves where the signatures differ. `backward` also compares gradients.
    `promote` runs both in float32 with the same rounded weights, to find what 16 bits hide.
    `pairs` maps the reference's names to the candidate's, for what is not paired by itself.
    A tensor is wrong past `threshold` (8) times the expected rounding, which is at least that of
    `precision`. Activations beyond `max_bytes` wait on disk. Both models are left as they were.
    """
    options = Options(
        _checked_threshold(threshold),
        checked_precision(precision),
        _checked_pairs(pairs),
        any_layout=candidate_inputs is not None,
    )
    theirs = ModelRunner("reference", reference, inputs)
    ours = ModelRunner(
        "candidate", candidate, inputs if candidate_inputs is None else candidate_inputs
    )
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(
            contextlib.closing(TensorCache(whole_number("max_bytes", max_bytes, 0)))
        )
        for runner, other in ((ours, theirs), (theirs, ours)):
            stack.enter_context(unnoticed(runner.device))
            runner.roundings = roundings(runner.model, other.model)
            runner.recipe = Recipe(torch.float32, throughout=True) if promote else None
        stack.enter_context(_plain_kernels(promote))
        alignment = Alignment(ours, theirs, cache, options)
        outputs = EndToEnd(alignment)
        refine(alignment)
        return verdict(alignment, Blame(alignment), outputs, backward)


@contextlib.contextmanager
def _plain_kernels(promote: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        # It would skip the modules of a transformer layer, and pass nested tensors between layers.
        fast_path = torch.backends.mha
        undo.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)
        cudnn: Any = torch.backends.cudnn
        for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            if promote and torch.cuda.is_initialized() and backend.fp32_precision == "tf32":
                undo.callback(setattr, backend, "fp32_precision", "tf32")
                backend.fp32_precision = "ieee"
        yield


def _checked_threshold(threshold: object) -> float:
    if threshold is None:
        return THRESHOLD
    if isinstance(threshold, bool) or not isinstance(threshold, numbers.Real):
        raise InvalidTypeError(f"Expected threshold to be a number, but found {threshold!r}.")
    if not 1 <= float(threshold) < math.inf:
        raise InvalidValueError(
            f"Expected threshold to be at least 1, but found {threshold!r}. It is no tolerance: it "
            f"counts multiples of the expected rounding, and is {THRESHOLD:g} by default."
        )
    return float(threshold)


def _checked_pairs(pairs: object) -> Mapping[str, str]:
    if pairs is None:
        return {}
    if isinstance(pairs, Mapping) and all(isinstance(x, str) for x in (*pairs, *pairs.values())):
        return pairs
    raise InvalidTypeError(
        f"Expected pairs to map the reference's names to the candidate's, but found {pairs!r}."
    )
