"""Runs the reference on the candidate's values, so that each error is local to one step."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from pyhookext.comparison.model_runner import ModelRunner, Visit
from pyhookext.comparison.pairing import Pair, Pairing
from pyhookext.comparison.precision import FLOAT32, FLOAT64, INT8, Precision
from pyhookext.comparison.recast import Recipe
from pyhookext.comparison.scores import Score, score
from pyhookext.comparison.tensor_cache import TensorCache
from pyhookext.comparison.trace import Key, Value, comparable
from pyhookext.errors import Error

# Sees a pair, the candidate's part and the reference's. It says whether to overwrite the latter.
Look = Callable[[Pair, Tensor, Tensor], bool]
# Runs the reference by a recipe.
Run = Callable[[Look, Recipe | None], None]

_TRUTH = Recipe(torch.float64, throughout=True)
# If float32 is this far from the float64 run, that run has gone astray.
_MOST_ROUNDING = 0.01


def forcing(pairing: Pairing, cache: TensorCache, look: Look = lambda *_: True) -> Visit:
    """Overwrites each paired value of the reference with the candidate's."""
    by_key = pairing.by_reference

    def visit(key: Key, tensor: Tensor, _: Value | None) -> Tensor | None:
        if key not in by_key:
            return None
        value, values = pairing.reference.trace[key], comparable(tensor)
        # Rounding has sent other tokens to this expert.
        if values.shape != value.shape:
            return None
        # In place if it can be, so that the other reader of a residual sees it too.
        substitute = None
        for pair in by_key[key]:
            theirs = pair.reference.layout.of(values)
            ours = cache[pairing.candidate.trace[pair.candidate.key].origin]
            ours = pair.candidate.layout.of(ours).to(theirs.device).reshape(theirs.shape)
            if not look(pair, ours, theirs) or key.is_result or tensor.is_quantized:
                continue
            if not value.writable and substitute is None:
                if tensor.layout is not torch.strided or torch.equal(ours.to(theirs), theirs):
                    continue
                values = comparable(substitute := tensor.clone())
            pair.reference.layout.of(values).copy_(ours)
        return substitute

    return visit


class Meter:
    """Scores pairs against the reference in float64, and in the precision of each pair."""

    def __init__(self, reference: ModelRunner, cache: TensorCache) -> None:
        self._reference, self._cache = reference, cache
        # Why the reference does not run in float64, once it has failed to.
        self.no_float64: str | None = None

    def measure(self, precisions: Mapping[Pair, Precision], run: Run) -> dict[Pair, Score]:
        """A pair that this run of the reference does not reach has no score."""
        by_recipe: dict[Recipe | None, set[Pair]] = {}
        for pair, precision in precisions.items():
            if precision > FLOAT64:
                by_recipe.setdefault(self._rounding_as(precision), set()).add(pair)
        try:
            for recipe, pairs in by_recipe.items():
                # Without a truth, the reference as it is would be compared with itself.
                if recipe or not self.no_float64:
                    self._keep_rounded(run, recipe, pairs)
            return self._scores(precisions, run, by_recipe.get(None, ()))
        finally:
            for pair in precisions:
                self._cache.discard(pair)

    def _rounding_as(self, precision: Precision) -> Recipe | None:
        own = self._reference.recipe or self._reference
        if own.dtype is precision.dtype and precision != INT8:
            return None
        return Recipe(precision.dtype, bool(self._reference.recipe), precision == INT8)

    def _keep_rounded(self, run: Run, recipe: Recipe | None, pairs: Collection[Pair]) -> None:
        def keep(pair: Pair, _: Tensor, theirs: Tensor) -> bool:
            if pair in pairs:
                self._cache.put(pair, theirs)
            return True

        try:
            run(keep, recipe)
        except Exception as error:
            # What this precision cannot reach gets the rounding of one op, which is strict.
            if recipe is None or isinstance(error, Error):
                raise

    def _scores(
        self, precisions: Mapping[Pair, Precision], run: Run, plain: Collection[Pair]
    ) -> dict[Pair, Score]:
        scores: dict[Pair, Score] = {}

        def look(pair: Pair, ours: Tensor, theirs: Tensor) -> bool:
            if pair in precisions:
                rounded = self._cache.get(pair)
                if rounded is not None and rounded.shape != theirs.shape:
                    rounded = None
                exact = not self.no_float64
                scores[pair] = score(ours, theirs, rounded, precisions[pair], exact=exact)
            return True

        if not self.no_float64:
            try:
                run(look, _TRUTH)
            except Error:
                raise
            except Exception as error:
                self.no_float64 = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            else:
                forward = (x for pair, x in scores.items() if "grad" not in pair.reference.key.at)
                if not any(x.precision <= FLOAT32 and x.expected > _MOST_ROUNDING for x in forward):
                    return scores
                self.no_float64 = "it gives quite other values there"
        scores.clear()
        for pair in plain:
            self._cache.discard(pair)
        run(look, None)
        return scores
