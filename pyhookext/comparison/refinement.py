"""Mends the pairing, until each pair that is wrong is wrong in its own right."""

from collections.abc import Collection

import torch
from torch import Tensor

from pyhookext.comparison.alignment import Alignment
from pyhookext.comparison.graph_matching import guesses
from pyhookext.comparison.local_error import forcing
from pyhookext.comparison.pairing import Pair, Pairing
from pyhookext.comparison.precision import precision_of
from pyhookext.comparison.roles import seldom_paired, uncrossed
from pyhookext.comparison.scores import score
from pyhookext.comparison.trace import Key, upstream
from pyhookext.comparison.weights import own_weights

# Rounding alone rarely reaches this ratio.
UNUSUAL = 3
_ROUNDS, _GUESSING_ROUNDS, _LENIENT_RUNS = 10, 3, 3
_PROBES = 32


def refine(alignment: Alignment) -> None:
    alignment.measure()
    guessing_rounds = 0
    for _ in range(_ROUNDS):
        if not alignment.wrong:
            return
        fresh = alignment.rematched() if _is_in_doubt(alignment) else alignment.pairing
        oddities = seldom_paired(alignment.pairing, fresh, alignment.wrong)
        if _bears_on_faults(alignment, fresh):
            alignment.pairing = fresh
        elif _uncross(alignment) or _keep_unpromoted(alignment):
            pass
        elif dropped := _harmless(alignment):
            alignment.reparametrised |= {each.candidate.key for each in dropped}
            alignment.drop(dropped)
        elif dropped := _misfits(alignment, oddities):
            alignment.drop(dropped)
        elif guessing_rounds < _GUESSING_ROUNDS and _guess(alignment, oddities):
            guessing_rounds += 1
        elif dropped := _idle_guesses(alignment):
            guessing_rounds = _GUESSING_ROUNDS
            alignment.drop(dropped)
        else:
            return
        alignment.measure()


def _unusual(alignment: Alignment) -> list[Pair]:
    return alignment.past(min(UNUSUAL, alignment.options.threshold))


def _followed(alignment: Alignment) -> set[Pair]:
    """The wrong pairs that a wrong pair is computed from. Overwriting them has not helped."""
    before = {each for pair in alignment.wrong for each in alignment.pairing.before(pair)}
    return before.intersection(alignment.wrong).difference(alignment.given)


def _gap(pairing: Pairing, pair: Pair) -> set[Key]:
    """The candidate's unpaired values on the way to `pair`."""
    unpaired, _ = pairing.of_candidate.span(pair.candidate.key)
    return {each for each in unpaired if not pairing.candidate.trace[each].alias_of}


def _is_in_doubt(alignment: Alignment) -> bool:
    pairing, wrong = alignment.pairing, set(alignment.wrong)
    return any(
        _gap(pairing, x) or wrong.intersection(pairing.before(x)) for x in _unusual(alignment)
    )


def _bears_on_faults(alignment: Alignment, fresh: Pairing) -> bool:
    if not set(alignment.wrong) <= set(fresh.pairs):
        return True
    added = {each.candidate.key for each in set(fresh.pairs) - set(alignment.pairing.pairs)}
    return any(added & _gap(alignment.pairing, each) for each in alignment.wrong)


def _uncross(alignment: Alignment) -> bool:
    found = uncrossed(alignment.pairing, alignment.wrong)
    mended = {
        old: new for old, new in found if not (old in alignment.given or new in alignment.banned)
    }
    alignment.drop(set(mended))
    for pair in mended.values():
        alignment.pairing.add(pair)
    return bool(mended)


def _keep_unpromoted(alignment: Alignment) -> bool:
    """A weight that was folded and then rounded to 16 bits has no equal in the reference."""
    pairing, before = alignment.pairing, len(alignment.unpromoted)
    for pair in alignment.wrong if pairing.candidate.runner.recipe else ():
        ours, theirs = (_weights_on_the_way(pairing, pair, place) for place in (0, 1))
        for weight in (x for x in ours if x.itemsize == 2):
            probes = weight.flatten()[:_PROBES]
            if not any(torch.isin(probes, each.to(probes)).all() for each in theirs):
                alignment.unpromoted[pair.candidate.key] = precision_of(weight.dtype)
    return len(alignment.unpromoted) > before


def _weights_on_the_way(pairing: Pairing, pair: Pair, place: int) -> list[Tensor]:
    side, key = pairing.sides[place], pair[place].key
    owners = {side.trace[each].owner for each in (key, *pairing.claims[place].span(key)[0])}
    return [x for name in owners for x in own_weights(side.runner.modules[name]).values()]


def _harmless(alignment: Alignment) -> set[Pair]:
    """The wrong pairs that break a later one when they are overwritten, and only then."""
    pairing, trace = alignment.pairing, alignment.pairing.reference.trace
    earlier = upstream(trace, [each.reference.key for each in _unusual(alignment)], lambda _: True)
    suspects = [
        x for x in alignment.wrong if x.reference.key in earlier and x not in alignment.given
    ]
    # A true fault would keep all that follows it astray.
    for faults in range(min(len(suspects), _LENIENT_RUNS)):
        astray, healed = _lenient_run(alignment, {*suspects[:faults], *alignment.given})
        agreeing = {x.reference.key for x in pairing.pairs} - {x.reference.key for x in astray}
        causes = upstream(trace, healed, lambda key: key not in agreeing)  # noqa: B023
        if found := {each for each in astray if each.reference.key in causes}:
            return found
    return set()


def _lenient_run(alignment: Alignment, faults: set[Pair]) -> tuple[set[Pair], set[Key]]:
    """Overwrites only the `faults` and what agrees. Returns what does not, and what is healed."""
    astray, healed, threshold = set(), set(), alignment.options.threshold

    def look(pair: Pair, ours: Tensor, theirs: Tensor) -> bool:
        if pair in faults or (before := alignment.scores.get(pair)) is None:
            return True
        error = score(ours, theirs, None, before.precision).error
        agrees = error <= 2 * threshold * before.expected
        if agrees and before.ratio > UNUSUAL and error < before.error / 2:
            healed.add(pair.reference.key)
        elif not (agrees and before.ratio <= threshold):
            astray.add(pair)
        return pair not in astray

    alignment.pairing.reference.runner.run(forcing(alignment.pairing, alignment.cache, look))
    return astray, healed


def _is_odd(pair: Pair, oddities: Collection[set[Key]]) -> bool:
    return any(part.key in keys for part, keys in zip(pair, oddities, strict=True))


def _misfits(alignment: Alignment, oddities: list[set[Key]]) -> set[Pair]:
    """Wrong pairs that would have proved harmless, were there no fault soon after them."""
    followed = _followed(alignment)
    doubtful = followed | alignment.guessed.intersection(alignment.wrong)
    reordered = {each for each in doubtful if alignment.scores[each].reordered}
    return reordered | {each for each in followed if _is_odd(each, oddities)}


def _guess(alignment: Alignment, oddities: list[set[Key]]) -> bool:
    pairing, wrong = alignment.pairing, set(alignment.wrong)
    # What also feeds a right pair is right.
    sound = set().union(*(_gap(pairing, each) for each in alignment.scores if each not in wrong))

    def allowed(pair: Pair) -> bool:
        origin = pairing.candidate.trace[pair.candidate.key].origin
        is_settled = origin in sound or origin in alignment.reparametrised
        return not (is_settled or pair in alignment.banned or _is_odd(pair, oddities))

    found = list(guesses(alignment.pairing, alignment.wrong, allowed))
    added = [each for each in found if alignment.pairing.add(each)]
    alignment.guessed.update(added)
    return bool(added)


def _idle_guesses(alignment: Alignment) -> set[Pair]:
    """They explain nothing, and only their place speaks for them."""
    ours, theirs = alignment.pairing.sides
    guessed = _followed(alignment) & alignment.guessed
    return {x for x in guessed if ours.kind(x.candidate.key) != theirs.kind(x.reference.key)}
