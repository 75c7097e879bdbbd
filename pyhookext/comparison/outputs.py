"""Compares what the models return when they are called as usual, from end to end."""

import math
from collections.abc import Mapping

from torch import Tensor, nn

from pyhookext.comparison.blame import Fault, symptoms
from pyhookext.comparison.causes import depends_on_mode
from pyhookext.comparison.measuring import Look
from pyhookext.comparison.pairing import Pair
from pyhookext.comparison.precision import FLOAT32, Precision
from pyhookext.comparison.recast import Recipe
from pyhookext.comparison.scores import Score, score
from pyhookext.comparison.search import Search
from pyhookext.comparison.subject import Subject
from pyhookext.comparison.values import Key, common_ancestor, comparable, span_precisions
from pyhookext.errors import InvalidValueError
from pyhookext.text import listed
from pyhookext.torch_internals.compiler import is_compiled
from pyhookext.wrappers import plain_names

# Rounding can grow from layer to layer in one model and not in the other, as when a tie is broken.
_DRIFT = 8


class Outputs:
    """The layers are traced eagerly and overwritten, which could hide what this finds."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._ours, self._theirs = search.whole.sides
        ours, theirs = (span_precisions(side.trace, ()) for side in search.whole.sides)
        self._precisions: dict[Pair, Precision] = {
            each: max(ours[each.candidate.key], theirs[each.reference.key])
            for each in search.results
        }
        if self._ours.subject.recipe:
            self._precisions = {x: search.allowed(y, y) for x, y in self._precisions.items()}
        self._precisions = {
            x: max(y, search.options.precision) for x, y in self._precisions.items()
        }
        self.scores: dict[Pair, Score] = {}
        self._check_reference()

    def _check_reference(self) -> None:
        subject, kept = self._theirs.subject, self._search.kept
        traced = {
            each.reference.key: kept["reference", each.reference.key] for each in self._precisions
        }
        if traced and not any(each.isfinite().any() for each in traced.values()):
            raise InvalidValueError(
                "The reference returns only NaN or infinity for this input, so there is nothing to "
                "compare. hx.explain(reference, inputs) finds where that starts."
            )
        first = self._call(subject)
        if not self._agree(first, traced, 1):
            if not self._agree(first, self._call(subject), 1):
                raise InvalidValueError(_random_reference(subject))
            for key in traced.keys() & first.keys():
                kept.put(("reference", key), first[key], copy=False)

    def fault(self, look_closely: bool) -> Fault | None:
        """Also fills `scores`, whose `expected` is measured only if the error calls for it."""
        search, kept = self._search, self._search.kept
        traced = {
            x.candidate.key: kept[self._ours.trace[x.candidate.key].origin]
            for x in self._precisions
        }
        called = self._call(self._ours.subject)
        as_traced = self._agree(called, traced, 0)
        called = {
            x: called[x] if x in called and called[x].shape == y.shape else y
            for x, y in traced.items()
        }
        for pair, precision in self._precisions.items():
            theirs = pair.reference.layout.of(kept["reference", pair.reference.key])
            ours = pair.candidate.layout.of(called[pair.candidate.key])
            self.scores[pair] = score(ours, theirs, None, precision)
        local = math.hypot(*(x.expected for x in search.scores.values()))
        limit = search.options.threshold * (_DRIFT if as_traced else 1)
        bound = local * limit if as_traced else 0
        if not look_closely or all(each.error <= bound for each in self.scores.values()):
            return None

        def run(look: Look, recipe: Recipe | None) -> None:
            found = self._call(self._theirs.subject, recipe)
            for pair in self._precisions:
                theirs = pair.reference.layout.of(found[pair.reference.key])
                look(pair, pair.candidate.layout.of(called[pair.candidate.key]), theirs)

        measured = search.meter.measure(self._precisions, run)
        for pair, each in measured.items():
            # The eager candidate has passed, so as much rounding as it shows is to be expected.
            theirs = pair.reference.layout.of(kept["reference", pair.reference.key])
            eager = score(
                pair.candidate.layout.of(traced[pair.candidate.key]), theirs, None, each.precision
            )
            expected = max(
                each.expected,
                0 if as_traced else eager.error,
                local * bool(search.meter.no_float64),
            )
            self.scores[pair] = each = each._replace(expected=expected)  # noqa: PLW2901
            if not each.ratio <= limit:
                return self._blamed(pair, as_traced)
        return None

    def _blamed(self, pair: Pair, as_traced: bool) -> Fault:
        found = list(symptoms(self.scores[pair]))
        if as_traced:
            return Fault(
                "", pair, None, ["Each layer is within rounding, but the result is not.", *found]
            )
        model = self._ours.subject.as_called
        compiled = [name for name, module in model.named_modules() if is_compiled(module)]
        names = plain_names(model, (f"{each}.x".lstrip(".") for each in compiled)).values()
        how = "compiled" if compiled else "as it is called, compiled or in parallel,"
        cause = f"Run eagerly its layers are right, but {how} it gives another result."
        return Fault(
            common_ancestor(x.rpartition(".")[0] for x in names), pair, None, [cause, *found]
        )

    def _call(self, subject: Subject, recipe: Recipe | None = None) -> dict[Key, Tensor]:
        return {key: comparable(each) for key, each in subject.results(recipe).items()}

    def _agree(self, a: Mapping[Key, Tensor], b: Mapping[Key, Tensor], place: int) -> bool:
        """But for the order of a parallel sum, which a GPU may change from run to run."""
        for pair, precision in self._precisions.items():
            key = pair[place].key
            if key in a and key in b and a[key].shape == b[key].shape:
                found = score(a[key], b[key], None, min(precision, FLOAT32))
                if not found.ratio <= (self._search.options.threshold if place else 1):
                    return False
        return True


def _random_reference(subject: Subject) -> str:
    modules: Mapping[str, nn.Module] = subject.modules
    training = [name for name, x in modules.items() if x.training and depends_on_mode(x)]
    advice = (
        f"Call reference.eval(): {listed(training, 3)} {'is' if len(training) == 1 else 'are'} in train mode."
        if training
        else "Seed or switch off whatever it draws at random."
    )
    return f"The reference is random: it gives two results for one input. {advice}"
