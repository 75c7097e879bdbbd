"""Traces both models, pairs their values, and scores the pairs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from pyhookext.comparison.local_error import Look, Meter, forcing
from pyhookext.comparison.model_runner import ModelRunner, Visit
from pyhookext.comparison.output_pairs import given_pairs, pair_results, unpaired_results
from pyhookext.comparison.pairing import CLOSE, Pair, Pairing, Side
from pyhookext.comparison.precision import EXACT, FLOAT32, TF32, Precision
from pyhookext.comparison.recast import Recipe
from pyhookext.comparison.scores import Score
from pyhookext.comparison.sketches import Sketches
from pyhookext.comparison.tensor_cache import TensorCache
from pyhookext.comparison.trace import Key, Trace, Value, comparable, live, span_precisions
from pyhookext.comparison.value_matching import Matcher


@dataclass
class Options:
    threshold: float
    # The least rounding to expect anywhere.
    precision: Precision
    names: Mapping[str, str]
    any_layout: bool


class Alignment:
    def __init__(
        self, candidate: ModelRunner, reference: ModelRunner, cache: TensorCache, options: Options
    ) -> None:
        self.cache, self.options = cache, options
        self.meter = Meter(reference, cache)
        self.scores: dict[Pair, Score] = {}
        # Pairs that were made only to narrow down a fault, and pairs that proved false.
        self.guessed: set[Pair] = set()
        self.banned: set[Pair] = set()
        # The candidate's values that differ by design, as where a scale is folded into a weight.
        self.reparametrised: set[Key] = set()
        # Its values that a promotion does not reach, with the precision that they keep.
        self.unpromoted: dict[Key, Precision] = {}
        self._matcher = Matcher(candidate, reference)

        def keep(key: Key, tensor: Tensor, value: Value | None) -> None:
            if value and not value.alias_of:
                cache.put(key, comparable(tensor))

        flow = candidate.trace(keep)
        self.main_precision = _main_precision(flow.products, flow.trace)
        self._shapes = {each.shape for each in flow.trace.values()}
        theirs = self._survey(reference, self._keep_result)
        sketches = Sketches({each.shape for each in theirs.trace.values()})
        for key, value in flow.trace.items():
            sketches.add(key, cache[value.origin])
        ours = Side(candidate, flow.trace, sketches)

        self.given = given_pairs(ours, theirs, options.names)
        # Of every value, and with only the pairs that are not in doubt.
        self.whole = Pairing(ours, theirs, self.given)
        pair_results(self.whole, any_layout=options.any_layout)
        self.results = [each for each in self.whole.pairs if each.candidate.key.is_result]
        self.unpaired_results = unpaired_results(self.whole)
        self.pairing = self._matched(self._live(ours, 0), self._live(theirs, 1), [])
        for key in flow.trace.keys() - self.pairing.candidate.trace.keys():
            cache.discard(key)

    def past(self, ratio: float) -> list[Pair]:
        """In the reference's order."""
        return [pair for pair, each in self.scores.items() if not each.ratio <= ratio]

    @property
    def wrong(self) -> list[Pair]:
        return self.past(self.options.threshold)

    def measure(self) -> None:
        def run(look: Look, recipe: Recipe | None) -> None:
            self.pairing.reference.runner.run(forcing(self.pairing, self.cache, look), recipe)

        precisions = self.precisions()
        for pair in filter(self._repeats_a_pair, self.results):
            precisions.pop(pair, None)
        self.scores = self.meter.measure(precisions, run)

    def rematched(self) -> Pairing:
        """With its paired values overwritten, the reference matches again past a fault."""
        pairing = self.pairing
        theirs = self._survey(pairing.reference.runner, forcing(pairing, self.cache))
        return self._matched(pairing.candidate, self._live(theirs, 1), pairing.pairs)

    def drop(self, pairs: set[Pair]) -> None:
        self.banned |= pairs
        self.pairing = Pairing(
            *self.pairing.sides, (x for x in self.pairing.pairs if x not in pairs)
        )

    def precisions(self) -> dict[Pair, Precision]:
        """In which each pair may have been rounded since the pairs before it."""
        pairing, found = self.pairing, {}
        ours, theirs = (
            span_precisions(side.trace, claims)
            for side, claims in zip(pairing.sides, pairing.claims, strict=True)
        )
        for pair in pairing.pairs:
            own = ours[pair.candidate.key]
            # A coarse float in a small part of the candidate is taken for a slip.
            if not (own.is_quantised or own == TF32):
                own = min(own, max(self.main_precision, FLOAT32))
            both = self.promoted(max(own, theirs[pair.reference.key]))
            found[pair] = max(both, self.unpromoted.get(pair.candidate.key, EXACT))
        return found

    def promoted(self, precision: Precision) -> Precision:
        """What `promote=` and `precision=` make of it."""
        if self.pairing.candidate.runner.recipe and not precision.is_quantised:
            precision = min(precision, FLOAT32)
        return precision if precision == EXACT else max(precision, self.options.precision)

    def _repeats_a_pair(self, result: Pair) -> bool:
        a, b = (
            part._replace(key=side.trace[part.key].origin)
            for side, part in zip(self.whole.sides, result, strict=True)
        )
        return Pair(a, b) != result and Pair(a, b) in self.pairing.by_reference.get(b.key, ())

    def _keep_result(self, key: Key, tensor: Tensor, _: Value | None) -> None:
        if key.is_result:
            self.cache.put(("reference", key), comparable(tensor))

    def _survey(self, reference: ModelRunner, then: Visit) -> Side:
        sketches = Sketches(self._shapes)

        def visit(key: Key, tensor: Tensor, value: Value | None) -> Tensor | None:
            sketches.add(key, comparable(tensor))
            return then(key, tensor, value)

        return Side(reference, reference.trace(visit).trace, sketches)

    def _live(self, side: Side, place: int) -> Side:
        ends = {each[place].key for each in self.whole.pairs}
        if all(self.unpaired_results):
            ends.update(self.unpaired_results[place])
        return Side(side.runner, live(side.trace, ends & side.trace.keys()), side.sketches)

    def _matched(self, ours: Side, theirs: Side, earlier: Iterable[Pair]) -> Pairing:
        def allowed(pair: Pair, distance: float) -> bool:
            is_open = distance < CLOSE or pair.candidate.key not in self.reparametrised
            return is_open and pair not in self.banned

        pairing = Pairing(ours, theirs, self.whole.pairs)
        self._matcher.extend(pairing, allowed, earlier)
        return pairing


def _main_precision(products: Counter[Precision], trace: Trace) -> Precision:
    """The coarsest in which at least half of the work is done."""
    counts = products or Counter(x.precision for x in trace.values() if x.precision != EXACT)
    seen = 0
    for precision in sorted(counts, reverse=True):
        seen += counts[precision]
        if 2 * seen >= counts.total():
            return precision
    return FLOAT32
