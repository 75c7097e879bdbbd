"""Mends the pairing, until each pair that is wrong is wrong in its own right."""

import re
from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor

from pyhookext.comparison.guesses import guesses
from pyhookext.comparison.measuring import forcing
from pyhookext.comparison.pairing import Pair, Pairing, Side
from pyhookext.comparison.precision import precision_of
from pyhookext.comparison.scores import score
from pyhookext.comparison.search import Search
from pyhookext.comparison.values import Key, upstream
from pyhookext.comparison.weights import own_weights

# Rounding alone rarely reaches this ratio.
UNUSUAL = 3
_ROUNDS, _GUESSING_ROUNDS, _LENIENT_RUNS = 10, 3, 3
_PROBES = 32


def settle(search: Search) -> None:
    search.measure()
    guessing_rounds = 0
    for _ in range(_ROUNDS):
        if not search.wrong:
            return
        fresh = search.rematched() if _is_in_doubt(search) else search.pairing
        oddities = _oddities(search, fresh)
        if _bears_on_faults(search, fresh):
            search.pairing = fresh
        elif _keep_unpromoted(search):
            pass
        elif dropped := _harmless(search):
            search.reparametrised |= {each.candidate.key for each in dropped}
            search.drop(dropped)
        elif dropped := _misfits(search, oddities):
            search.drop(dropped)
        elif guessing_rounds < _GUESSING_ROUNDS and _guess(search, oddities):
            guessing_rounds += 1
        elif dropped := _idle_guesses(search):
            guessing_rounds = _GUESSING_ROUNDS
            search.drop(dropped)
        else:
            return
        search.measure()


def _unusual(search: Search) -> list[Pair]:
    return search.past(min(UNUSUAL, search.options.threshold))


def _followed(search: Search) -> set[Pair]:
    """The wrong pairs that a wrong pair is computed from. Overwriting them has not helped."""
    before = {each for pair in search.wrong for each in search.pairing.before(pair)}
    return before.intersection(search.wrong).difference(search.given)


def _gap(pairing: Pairing, pair: Pair) -> set[Key]:
    """The candidate's unpaired values on the way to `pair`."""
    unpaired, _ = pairing.of_candidate.span(pair.candidate.key)
    return {each for each in unpaired if not pairing.candidate.trace[each].alias_of}


def _is_in_doubt(search: Search) -> bool:
    pairing, wrong = search.pairing, set(search.wrong)
    return any(_gap(pairing, x) or wrong.intersection(pairing.before(x)) for x in _unusual(search))


def _bears_on_faults(search: Search, fresh: Pairing) -> bool:
    if not set(search.wrong) <= set(fresh.pairs):
        return True
    added = {each.candidate.key for each in set(fresh.pairs) - set(search.pairing.pairs)}
    return any(added & _gap(search.pairing, each) for each in search.wrong)


def _keep_unpromoted(search: Search) -> bool:
    """A weight that was folded and then rounded to 16 bits has no equal in the reference."""
    pairing, before = search.pairing, len(search.unpromoted)
    for pair in search.wrong if pairing.candidate.subject.recipe else ():
        ours, theirs = (_weights_on_the_way(pairing, pair, place) for place in (0, 1))
        for weight in (x for x in ours if x.itemsize == 2):
            probes = weight.flatten()[:_PROBES]
            if not any(torch.isin(probes, each.to(probes)).all() for each in theirs):
                search.unpromoted[pair.candidate.key] = precision_of(weight.dtype)
    return len(search.unpromoted) > before


def _weights_on_the_way(pairing: Pairing, pair: Pair, place: int) -> list[Tensor]:
    side, key = pairing.sides[place], pair[place].key
    owners = {side.trace[each].owner for each in (key, *pairing.claims[place].span(key)[0])}
    return [x for name in owners for x in own_weights(side.subject.modules[name]).values()]


def _harmless(search: Search) -> set[Pair]:
    """The wrong pairs that break a later one when they are overwritten, and only then."""
    pairing, trace = search.pairing, search.pairing.reference.trace
    earlier = upstream(trace, [each.reference.key for each in _unusual(search)], lambda _: True)
    suspects = [x for x in search.wrong if x.reference.key in earlier and x not in search.given]
    # A true fault would keep all that follows it astray.
    for faults in range(min(len(suspects), _LENIENT_RUNS)):
        astray, healed = _lenient_run(search, {*suspects[:faults], *search.given})
        agreeing = {x.reference.key for x in pairing.pairs} - {x.reference.key for x in astray}
        causes = upstream(trace, healed, lambda key: key not in agreeing)  # noqa: B023
        if found := {each for each in astray if each.reference.key in causes}:
            return found
    return set()


def _lenient_run(search: Search, faults: set[Pair]) -> tuple[set[Pair], set[Key]]:
    """Overwrites only the `faults` and what agrees. Returns what does not, and what is healed."""
    astray, healed, threshold = set(), set(), search.options.threshold

    def look(pair: Pair, ours: Tensor, theirs: Tensor) -> bool:
        if pair in faults or (before := search.scores.get(pair)) is None:
            return True
        error = score(ours, theirs, None, before.precision).error
        agrees = error <= 2 * threshold * before.expected
        if agrees and before.ratio > UNUSUAL and error < before.error / 2:
            healed.add(pair.reference.key)
        elif not (agrees and before.ratio <= threshold):
            astray.add(pair)
        return pair not in astray

    search.pairing.reference.subject.run(forcing(search.pairing, search.kept, look))
    return astray, healed


def _oddities(search: Search, fresh: Pairing) -> list[set[Key]]:
    """For each model, the values whose role has no counterpart in most of the sound blocks."""
    found = []
    for place, (side, claims) in enumerate(zip(fresh.sides, fresh.claims, strict=True)):
        keys = [each[place].key for each in search.wrong]
        paired = search.pairing.claims[place]
        doubtful = set(keys).union(*(paired.span(each)[0] for each in keys))
        # The reference may well pass on a tensor where a faulty candidate changes it.
        roles = {x: _role(side, x) for x, y in side.trace.items() if not (place and y.alias_of)}
        votes: Counter[tuple[object, ...]] = Counter()
        for key in roles.keys() - doubtful:
            votes[roles[key]] += 1 if key in claims.parts else -1
        found.append({key for key, role in roles.items() if votes[role] < 0})
    return found


def _role(side: Side, key: Key) -> tuple[object, ...]:
    """The same for a value in each of the repeated blocks."""
    name = re.sub(r"\d+(?=\.)", "*", key.module)
    return name, key.at, key.path, side.kind(key), bool(side.trace[key].alias_of)


def _is_odd(pair: Pair, oddities: Collection[set[Key]]) -> bool:
    return any(part.key in keys for part, keys in zip(pair, oddities, strict=True))


def _misfits(search: Search, oddities: list[set[Key]]) -> set[Pair]:
    """Wrong pairs that would have proved harmless, were there no fault soon after them."""
    followed = _followed(search)
    doubtful = followed | search.guessed.intersection(search.wrong)
    reordered = {each for each in doubtful if search.scores[each].reordered}
    return reordered | {each for each in followed if _is_odd(each, oddities)}


def _guess(search: Search, oddities: list[set[Key]]) -> bool:
    pairing, wrong = search.pairing, set(search.wrong)
    # What also feeds a right pair is right.
    sound = set().union(*(_gap(pairing, each) for each in search.scores if each not in wrong))

    def allowed(pair: Pair) -> bool:
        origin = pairing.candidate.trace[pair.candidate.key].origin
        is_settled = origin in sound or origin in search.reparametrised
        return not (is_settled or pair in search.banned or _is_odd(pair, oddities))

    found = list(guesses(search.pairing, search.wrong, allowed))
    added = [each for each in found if search.pairing.add(each)]
    search.guessed.update(added)
    return bool(added)


def _idle_guesses(search: Search) -> set[Pair]:
    """They explain nothing, and only their place speaks for them."""
    ours, theirs = search.pairing.sides
    guessed = _followed(search) & search.guessed
    return {x for x in guessed if ours.kind(x.candidate.key) != theirs.kind(x.reference.key)}
