"""Compares what the models return when they are called as usual, from end to end."""

import math

from torch import Tensor

from pyhookext.comparison import causes
from pyhookext.comparison.alignment import Alignment
from pyhookext.comparison.blame import Fault, symptoms
from pyhookext.comparison.local_error import Look
from pyhookext.comparison.model_runner import ModelRunner
from pyhookext.comparison.pairing import Pair
from pyhookext.comparison.precision import FLOAT32, Precision
from pyhookext.comparison.recast import Recipe
from pyhookext.comparison.scores import Score, score
from pyhookext.comparison.trace import common_ancestor, comparable, span_precisions
from pyhookext.errors import InvalidValueError
from pyhookext.reports.table import label
from pyhookext.text import listed
from pyhookext.torch_internals.compiler import is_compiled
from pyhookext.wrappers import join, plain_names

# Rounding can grow from layer to layer in one model and not in the other, as when a tie is broken.
DRIFT = 8

# One model's part of each pair of results.
Returned = dict[Pair, Tensor]


class EndToEnd:
    """The layers are traced eagerly and overwritten, which could hide what this finds."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        self._ours, self._theirs = (side.runner for side in alignment.whole.sides)
        ours, theirs = (span_precisions(side.trace, ()) for side in alignment.whole.sides)
        self._precisions = {
            each: alignment.promoted(max(ours[each.candidate.key], theirs[each.reference.key]))
            for each in alignment.results
        }
        self.scores: dict[Pair, Score] = {}

        traced = self._traced(1)
        if traced and not any(each.isfinite().any() for each in traced.values()):
            raise InvalidValueError(
                "The reference returns only NaN or infinity for this input, so there is nothing to "
                "compare. hx.explain(reference, inputs) finds where that starts."
            )
        if self._is_random(1, self._called(1), traced):
            raise InvalidValueError(_random_reference(self._theirs))

    def fault(self, look_closely: bool) -> Fault | None:
        """Also fills `scores`, whose `expected` is measured only if the error calls for it."""
        alignment, traced, theirs = self._alignment, self._traced(0), self._traced(1)
        precisions = {
            x: max([y, *alignment.unpromoted.values()]) for x, y in self._precisions.items()
        }
        eager = self.scores = {
            x: score(traced[x], theirs[x], None, y) for x, y in precisions.items()
        }
        if not look_closely:
            return None
        called = self._called(0)
        as_traced = self._agree(called, traced, FLOAT32, 1)
        if not as_traced and self._is_random(0, called, traced):
            return self._random_candidate()
        local = math.hypot(*(x.expected for x in alignment.scores.values()))
        limit = alignment.options.threshold * (DRIFT if as_traced else 1)
        if as_traced and all(each.error <= local * limit for each in eager.values()):
            return None

        def run(look: Look, recipe: Recipe | None) -> None:
            for pair, tensor in self._called(1, recipe).items():
                look(pair, called[pair], tensor)

        self.scores = alignment.meter.measure(precisions, run)
        for pair, each in self.scores.items():
            # The eager candidate has passed, so as much rounding as it shows is to be expected.
            least = max(
                eager[pair].error * (not as_traced), local * bool(alignment.meter.no_float64)
            )
            self.scores[pair] = each._replace(expected=max(each.expected, least))
            if not self.scores[pair].ratio <= limit:
                fault = compiled_fault(self._ours, pair, "another result")
                if as_traced:
                    fault = Fault("", pair, None, ["Each layer is within rounding, but not this."])
                fault.causes += symptoms(each)
                return fault
        return None

    def _traced(self, place: int) -> Returned:
        cache, trace = self._alignment.cache, self._alignment.whole.candidate.trace
        return {
            pair: pair[place].layout.of(
                cache["reference", pair.reference.key]
                if place
                else cache[trace[pair[0].key].origin]
            )
            for pair in self._precisions
        }

    def _called(self, place: int, recipe: Recipe | None = None) -> Returned:
        side, found = self._alignment.whole.sides[place], {}
        results = side.runner.results(recipe)
        for pair in self._precisions:
            key, layout = pair[place]
            # DataParallel stacks the losses of its replicas, and rebuilds what holds them.
            if key in results and (each := comparable(results[key])).shape == side.trace[key].shape:
                found[pair] = layout.of(each)
        return found if len(found) == len(self._precisions) else {**self._traced(place), **found}

    def _is_random(self, place: int, called: Returned, traced: Returned) -> bool:
        """A GPU may also change the order of a sum from run to run, which is only rounding."""
        runner = self._alignment.whole.sides[place].runner
        precision = FLOAT32 if runner.drawing else None
        threshold = self._alignment.options.threshold
        if self._agree(called, traced, precision, threshold):
            return False
        return not self._agree(called, self._called(place), precision, threshold)

    def _agree(self, a: Returned, b: Returned, finest: Precision | None, ratio: float) -> bool:
        precisions = ((x, min(y, finest or y)) for x, y in self._precisions.items())
        return all(score(a[x], b[x], None, y).ratio <= ratio for x, y in precisions)

    def _random_candidate(self) -> Fault:
        name = next(iter(self._ours.drawing), "")
        found = ["It is random: the candidate gives two results for one input."]
        found += causes.mode(self._ours.modules[name], None)
        return Fault(name, next(iter(self.scores)), None, found)


def compiled_fault(runner: ModelRunner, pair: Pair, what: str) -> Fault:
    model = runner.as_called
    keys = [join(name, "x") for name, module in model.named_modules() if is_compiled(module)]
    names = (each.rpartition(".")[0] for each in plain_names(model, keys).values())
    how = "compiled" if keys else "as it is called, compiled or in parallel,"
    cause = f"Run eagerly its layers are right, but {how} it gives {what}."
    return Fault(common_ancestor(names), pair, None, [cause])


def _random_reference(runner: ModelRunner) -> str:
    modules = {label(x): runner.modules[x].training for x in runner.drawing}
    advice = "Seed or switch off whatever it draws at random."
    if training := [name for name, is_training in modules.items() if is_training]:
        advice = f"Call reference.eval(), as it has layers in train mode: {listed(training, 3)}."
    elif modules:
        advice = f"Seed or switch off what it draws in {listed(modules, 3)}."
    return f"The reference is random: it gives two results for one input. {advice}"
