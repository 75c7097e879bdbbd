"""Pairs and scores the values of both models, until each wrong one is wrong in its own right."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from pyhookext.comparison.guesses import guesses
from pyhookext.comparison.kept import Kept
from pyhookext.comparison.measuring import Look, Meter, forcing
from pyhookext.comparison.pairing import Matcher, Pair, Pairing, Side
from pyhookext.comparison.precision import EXACT, FLOAT32, Precision
from pyhookext.comparison.recast import Recipe
from pyhookext.comparison.results import given_pairs, pair_results, unpaired_results
from pyhookext.comparison.scores import Score, score
from pyhookext.comparison.sketches import Sketches
from pyhookext.comparison.subject import Subject, Visit
from pyhookext.comparison.values import Key, Value, comparable, live, span_precisions, upstream

_ROUNDS, _GUESSING_ROUNDS, _LENIENT_RUNS = 8, 3, 3
# No benign pair has been seen past this ratio, so the value before it may be no true pair.
_UNUSUAL = 3


@dataclass
class Options:
    threshold: float
    # The least rounding to expect anywhere.
    precision: Precision
    names: Mapping[str, str]
    any_layout: bool


class Search:
    def __init__(
        self, candidate: Subject, reference: Subject, kept: Kept, options: Options
    ) -> None:
        self.kept, self.options = kept, options
        self.meter = Meter(reference, kept)
        self.scores: dict[Pair, Score] = {}
        # Pairs that were made only to narrow down a fault.
        self.guessed: set[Pair] = set()
        # The candidate's values that differ by design, as where a scale is folded into a weight.
        self.reparametrised: set[Key] = set()
        self._matcher = Matcher(candidate, reference)
        self._banned: set[Pair] = set()

        def keep(key: Key, tensor: Tensor, value: Value | None) -> None:
            if value and not value.alias_of:
                kept.put(key, comparable(tensor))

        flow = candidate.trace(keep)
        self.main_precision = _main_precision(flow.products, flow.trace)
        self._shapes = {each.shape for each in flow.trace.values()}
        theirs = self._survey(reference, self._keep_result)
        sketches = Sketches({each.shape for each in theirs.trace.values()})
        for key, value in flow.trace.items():
            sketches.add(key, kept[value.origin])
        ours = Side(candidate, flow.trace, sketches)

        self.whole = Pairing(ours, theirs, given_pairs(ours, theirs, options.names))
        self._given = set(self.whole.pairs)
        pair_results(self.whole, any_layout=options.any_layout)
        self.results = [each for each in self.whole.pairs if each.candidate.key.is_result]
        self.unpaired_results = unpaired_results(self.whole)
        self.pairing = self._matched(self._live(ours, 0), self._live(theirs, 1), [])
        for key in flow.trace.keys() - self.pairing.candidate.trace.keys():
            kept.discard(key)

    @property
    def wrong(self) -> list[Pair]:
        """In the reference's order."""
        return [pair for pair, x in self.scores.items() if not x.ratio <= self.options.threshold]

    def settle(self) -> None:
        self._measure()
        guessing_rounds = 0
        for _ in range(_ROUNDS):
            if not self.wrong:
                return
            fresh = self._rematched()
            if self._bears_on_faults(fresh):
                self.pairing = fresh
            elif dropped := self._harmless():
                self.reparametrised |= {each.candidate.key for each in dropped}
                self._drop(dropped)
            elif guessing_rounds < _GUESSING_ROUNDS and self._guess(fresh):
                guessing_rounds += 1
            elif dropped := self._idle_guesses():
                guessing_rounds = _GUESSING_ROUNDS
                self._drop(dropped)
            else:
                return
            self._measure()

    def precisions(self) -> dict[Pair, Precision]:
        """In which each pair may have been rounded since the pairs before it."""
        pairing = self.pairing
        ours, theirs = (
            span_precisions(side.trace, claims)
            for side, claims in zip(pairing.sides, pairing.claims, strict=True)
        )
        return {
            x: self.allowed(ours[x.candidate.key], theirs[x.reference.key]) for x in pairing.pairs
        }

    def allowed(self, ours: Precision, theirs: Precision) -> Precision:
        """A coarse dtype in a small part of the candidate is taken for a slip."""
        if self.pairing.candidate.subject.recipe:
            ours, theirs = (x if x.is_quantised else min(x, FLOAT32) for x in (ours, theirs))
        elif ours > FLOAT32 and not ours.is_quantised and ours.name != "tf32":
            ours = min(ours, max(self.main_precision, FLOAT32))
        found = max(ours, theirs)
        return found if found == EXACT else max(found, self.options.precision)

    def before(self, pair: Pair) -> list[Pair]:
        """The pairs whose values the reference computed this one from."""
        _, starts = self.pairing.of_reference.span(pair.reference.key)
        return [each for key in starts for each in self._by_reference.get(key, ())]

    def _measure(self) -> None:
        def run(look: Look, recipe: Recipe | None) -> None:
            self.pairing.reference.subject.run(forcing(self.pairing, self.kept, look), recipe)

        self._by_reference: dict[Key, list[Pair]] = {}
        for pair in self.pairing.pairs:
            self._by_reference.setdefault(pair.reference.key, []).append(pair)
        precisions = self.precisions()
        for pair in filter(self._repeats_a_pair, self.results):
            precisions.pop(pair, None)
        self.scores = self.meter.measure(precisions, run)

    def _repeats_a_pair(self, result: Pair) -> bool:
        if result not in self._by_reference.get(result.reference.key, ()):
            return False
        a, b = (
            part._replace(key=side.trace[part.key].origin)
            for side, part in zip(self.pairing.sides, result, strict=True)
        )
        return Pair(a, b) != result and Pair(a, b) in self._by_reference.get(b.key, ())

    def _keep_result(self, key: Key, tensor: Tensor, _: Value | None) -> None:
        if key.is_result:
            self.kept.put(("reference", key), comparable(tensor))

    def _survey(self, reference: Subject, then: Visit) -> Side:
        sketches = Sketches(self._shapes)

        def visit(key: Key, tensor: Tensor, value: Value | None) -> Tensor | None:
            sketches.add(key, comparable(tensor))
            return then(key, tensor, value)

        return Side(reference, reference.trace(visit).trace, sketches)

    def _live(self, side: Side, place: int) -> Side:
        ends = {each[place].key for each in self.whole.pairs}
        if all(self.unpaired_results):
            ends.update(self.unpaired_results[place])
        return Side(side.subject, live(side.trace, ends & side.trace.keys()), side.sketches)

    def _matched(self, ours: Side, theirs: Side, earlier: list[Pair]) -> Pairing:
        def allowed(pair: Pair) -> bool:
            return pair not in self._banned and pair.candidate.key not in self.reparametrised

        pairing = Pairing(ours, theirs, self.whole.pairs)
        self._matcher.extend(pairing, allowed)
        for pair in earlier:
            pairing.add(pair)
        return pairing

    def _rematched(self) -> Pairing:
        """With its paired values overwritten, the reference matches again past a fault."""
        pairing, wrong = self.pairing, set(self.wrong)
        if not any(self._gap(x) or wrong.intersection(self.before(x)) for x in self._unusual()):
            return pairing
        theirs = self._survey(
            pairing.reference.subject, forcing(pairing, self.kept, lambda *_: True)
        )
        return self._matched(pairing.candidate, self._live(theirs, 1), pairing.pairs)

    def _unusual(self) -> list[Pair]:
        least = min(_UNUSUAL, self.options.threshold)
        return [pair for pair, each in self.scores.items() if not each.ratio <= least]

    def _gap(self, pair: Pair) -> set[Key]:
        trace = self.pairing.candidate.trace
        unpaired, _ = self.pairing.of_candidate.span(pair.candidate.key)
        return {each for each in unpaired if not trace[each].alias_of}

    def _bears_on_faults(self, fresh: Pairing) -> bool:
        if not set(self.wrong) <= set(fresh.pairs):
            return True
        added = {each.candidate.key for each in set(fresh.pairs) - set(self.pairing.pairs)}
        return any(added & self._gap(each) for each in self.wrong)

    def _harmless(self) -> set[Pair]:
        """The wrong pairs that break a later one when they are overwritten, and only then."""
        wrong, trace = self.wrong, self.pairing.reference.trace
        suspects = upstream(trace, [each.reference.key for each in self._unusual()], lambda _: True)
        open_ = [x for x in wrong if x.reference.key in suspects and x not in self._given]
        for settled in range(min(len(open_), _LENIENT_RUNS)):
            faults = {*open_[:settled], *self._given}
            astray, healed = self._lenient_run(faults)
            keys = {each.reference.key for each in astray}
            passable = lambda key, keys=keys: key in keys or key not in self.pairing.of_reference  # noqa: E731
            causes = upstream(trace, healed, passable)
            if found := {each for each in astray if each.reference.key in causes}:
                return found
        roles = set(map(self.role, self.reparametrised))
        followed = {each for pair in wrong for each in self.before(pair)}
        return {x for x in open_ if x in followed and self.role(x.candidate.key) in roles}

    def _lenient_run(self, faults: set[Pair]) -> tuple[set[Pair], set[Key]]:
        """Overwrites only the `faults`, and what agrees. Returns what does not, and what is healed."""
        astray, healed = set(), set()

        def look(pair: Pair, ours: Tensor, theirs: Tensor) -> bool:
            if pair in faults or (before := self.scores.get(pair)) is None:
                return True
            error = score(ours, theirs, None, before.precision).error
            agrees = error <= self.options.threshold * before.expected * 2
            if agrees and before.ratio > _UNUSUAL and error < before.error / 2:
                healed.add(pair.reference.key)
            elif not (agrees and before.ratio <= self.options.threshold):
                astray.add(pair)
            return pair not in astray

        self.pairing.reference.subject.run(forcing(self.pairing, self.kept, look))
        return astray, healed

    def role(self, key: Key) -> tuple[object, ...]:
        """The same for a value of the candidate in each of its repeated blocks."""
        name = re.sub(r"\d+(?=\.)", "*", key.module)
        return name, key.at, key.path, self.pairing.candidate.kind(key)

    def _guess(self, fresh: Pairing) -> bool:
        # A role that has no counterpart in the sound blocks has none in this one.
        gaps = {key for pair in self.wrong for key in self._gap(pair)}
        votes: Counter[tuple[object, ...]] = Counter()
        for key in set(fresh.candidate.distinct) - gaps:
            votes[self.role(key)] += 1 if key in fresh.of_candidate.parts else -1
        barred = {key for key in gaps if votes[self.role(key)] < 0} | self.reparametrised
        found = guesses(self.pairing, self.wrong, barred)
        added = [each for each in found if each not in self._banned and self.pairing.add(each)]
        self.guessed.update(added)
        return bool(added)

    def _idle_guesses(self) -> set[Pair]:
        """They explain nothing, as what follows them is still wrong."""
        wrong, sides = set(self.wrong), self.pairing.sides
        followed = {each for pair in wrong for each in self.before(pair)} & wrong & self.guessed
        return {x for x in followed if sides[0].kind(x[0].key) != sides[1].kind(x[1].key)}

    def _drop(self, pairs: set[Pair]) -> None:
        self._banned |= pairs
        self.pairing = Pairing(
            *self.pairing.sides, (x for x in self.pairing.pairs if x not in pairs)
        )


def _main_precision(products: Counter[Precision], trace: Mapping[Key, Value]) -> Precision:
    """The coarsest in which at least half of the work is done."""
    counts = products or Counter(x.precision for x in trace.values() if x.precision != EXACT)
    seen = 0
    for precision in sorted(counts, reverse=True):
        seen += counts[precision]
        if 2 * seen >= counts.total():
            return precision
    return FLOAT32
