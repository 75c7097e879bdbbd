"""Shares out an op's non-finite results among its inputs' origins, and the op itself.

The op is run again with the non-finite values of one origin at a time, and a harmless number in
place of the others. What is non-finite with none of them, the op made. So no op needs a rule.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext.incidents.provenance import Link, Origin, Part, Place
from pyhookext.incidents.values import Counts, count_nonfinite, is_nonfinite, real_values
from pyhookext.torch_internals.tracing import pytree, written_arguments

# In the domain of log, sqrt, acos and a division, and too small for a sum to overflow.
_HARMLESS = 2.0**-6
# Later origins get what is left, so that an op with a thousand inputs is not run as often.
_MOST_RERUNS = 4


class NonFiniteInput(NamedTuple):
    counts: Counts
    parts: list[Part]
    is_all_nonfinite: bool


class OpCall(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def outputs(self, result: Any) -> list[Tensor]:
        """What it returned or wrote, of the tensors that can hold NaN."""
        written = written_arguments(*self)
        leaves = [result] if isinstance(result, Tensor) else pytree.tree_leaves(result)
        distinct = {id(x): x for x in (*leaves, *pytree.tree_leaves(written))} if written else {}
        return [x for each in distinct.values() or leaves if (x := real_values(each)) is not None]


class Attribution:
    """For one call of an op."""

    def __init__(
        self,
        call: OpCall,
        place: Place,
        inputs: dict[int, NonFiniteInput],
        overwritten: dict[int, Tensor],
    ) -> None:
        """Both are by the id of an argument. `overwritten` has copies from before the call."""
        self._call, self._place = call, place
        self._inputs, self._overwritten = inputs, overwritten
        links = [part.link for each in inputs.values() for part in each.parts]
        self._links = {x.origin: x for x in sorted(links, key=lambda each: each.origin.rank)}
        self._reruns: dict[Origin | None, list[Tensor] | None] = {}

    def parts(self, index: int, output: Tensor, counts: Counts) -> list[Part]:
        """Of the `index`-th output, which holds `counts`."""
        if not self._links:
            return [self._made_here(output, None, counts)]
        origins, own = list(self._links), self._own_elements(index, output)
        if own is None and len(origins) == 1 and not (origins[0].is_mask and counts.nan):
            return [Part(self._passed_on(origins[0], counts))]
        left, parts = is_nonfinite(output), []
        if own is not None:
            parts.append(self._made_here(output, own, count_nonfinite(output[own])))
            left &= ~own
        for place, origin in enumerate(origins):
            is_last = place == min(len(origins) - 1, _MOST_RERUNS)
            alone = None if is_last else self._rerun(origin, index, output)
            taken = left if alone is None else left & is_nonfinite(alone)
            parts += self._from_origin(origin, output, taken)
            if alone is None or not (left := left & ~taken).any():
                break
        return parts

    def _own_elements(self, index: int, output: Tensor) -> Tensor | None:
        """Those that come out the same from finite inputs."""
        if any(x.is_all_nonfinite and x.counts.nan for x in self._inputs.values()):
            return None
        clean = self._rerun(None, index, output)
        if clean is None or not count_nonfinite(clean):
            return None
        own = is_nonfinite(clean) & ((clean == output) | (clean.isnan() & output.isnan()))
        return own if own.any() else None

    def _from_origin(self, origin: Origin, output: Tensor, where: Tensor) -> list[Part]:
        parts = []
        if origin.is_mask and (spoilt := where & output.isnan()).any():
            parts.append(self._made_here(output, spoilt, Counts(int(spoilt.sum())), origin))
            where = where & ~spoilt
        if counts := count_nonfinite(output[where]):
            parts.append(Part(self._passed_on(origin, counts), where))
        return parts

    def _passed_on(self, origin: Origin, counts: Counts) -> Link:
        return Link(origin, self._place, counts, self._links[origin])

    def _made_here(
        self, output: Tensor, where: Tensor | None, counts: Counts, mask: Origin | None = None
    ) -> Part:
        constants = pytree.tree_leaves((self._call.args, self._call.kwargs))
        asked_for = any(isinstance(each, float) and math.isinf(each) for each in constants)
        is_literal = self._call.op is torch.ops.aten.lift_fresh.default
        is_mask = (asked_for or is_literal) and not counts.nan
        origin = Origin(self._place, counts, output.dtype, is_mask=is_mask)
        return Part(Link(origin, self._place, counts, self._links[mask] if mask else None), where)

    def _rerun(self, kept: Origin | None, index: int, output: Tensor) -> Tensor | None:
        if kept not in self._reruns:
            self._reruns[kept] = self._outputs_with(kept)
        outputs = self._reruns[kept] or []
        fits = index < len(outputs) and outputs[index].shape == output.shape
        return outputs[index] if fits else None

    def _outputs_with(self, kept: Origin | None) -> list[Tensor] | None:
        op, args, kwargs = self._call
        # Another op may communicate, and a random one would use up random numbers.
        if getattr(op, "namespace", "") != "aten" or _draws_random_numbers(self._call):
            return None

        def stand_in(tensor: Tensor) -> Tensor:
            found, before = self._inputs.get(id(tensor)), self._overwritten.get(id(tensor))
            # Batch norm writes its running statistics, and its schema does not say so.
            if found is None and before is None and tensor.dim() != 1:
                return tensor
            copy = (tensor if before is None else before).clone()
            if found and (values := real_values(copy)) is not None:
                for part in (each for each in found.parts if each.link.origin is not kept):
                    if part.where is None:
                        values.nan_to_num_(_HARMLESS, _HARMLESS, _HARMLESS)
                    else:
                        values.masked_fill_(part.where, _HARMLESS)
            return copy

        try:
            again = OpCall(op, *pytree.tree_map_only(Tensor, stand_in, (args, kwargs)))
            return again.outputs(op(*again.args, **again.kwargs))
        except RuntimeError:  # The harmless number may make a matrix singular.
            return None


def _draws_random_numbers(call: OpCall) -> bool:
    if torch.Tag.nondeterministic_seeded not in call.op.tags:
        return False
    # Attention has the tag whatever its dropout is, and its only other float is a keyword.
    return "attention" not in call.op.__name__ or any(
        isinstance(each, float) and each for each in call.args
    )
