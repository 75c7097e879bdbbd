"""A model repeats its blocks, so the sound ones show how a faulty one should be paired."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from pyhookext.comparison.pairing import Pair, Pairing, Side
from pyhookext.comparison.trace import Key

Role = tuple[object, ...]


def seldom_paired(pairing: Pairing, fresh: Pairing, wrong: Collection[Pair]) -> list[set[Key]]:
    """For each model, the values whose role has no counterpart in most of the sound blocks."""
    found = []
    for place, (side, claims) in enumerate(zip(fresh.sides, fresh.claims, strict=True)):
        keys = [each[place].key for each in wrong]
        doubtful = set(keys).union(*(pairing.claims[place].span(each)[0] for each in keys))
        # The reference may well pass on a tensor where a faulty candidate changes it.
        roles = {x: _role(side, x) for x, y in side.trace.items() if not (place and y.alias_of)}
        votes: Counter[Role] = Counter()
        for key in roles.keys() - doubtful:
            votes[roles[key]] += 1 if key in claims.parts else -1
        found.append({key for key, role in roles.items() if votes[role] < 0})
    return found


def uncrossed(pairing: Pairing, wrong: Collection[Pair]) -> Iterator[tuple[Pair, Pair]]:
    """Pairs at a fault whose counterparts are exchanged, each with the pair that is usual there.

    A layer that was loaded with its neighbour's weights gives its neighbour's values.
    """
    usual = _usual(pairing, wrong)
    for fault in wrong:
        pairs = dict.fromkeys([*pairing.before(fault), fault])
        unusual = [each for each in pairs if _roles(pairing, each) not in usual]
        for pair in unusual:
            others = (Pair(pair.candidate, each.reference) for each in unusual)
            yield from [(pair, each) for each in others if _roles(pairing, each) in usual][:1]


def mismatched(pairing: Pairing, wrong: Collection[Pair]) -> set[Pair]:
    """The wrong pairs in which the reference's value has another counterpart in sound blocks."""
    usual = _usual(pairing, wrong)
    known, roles = {theirs for _, theirs in usual}, {x: _roles(pairing, x) for x in wrong}
    return {pair for pair, each in roles.items() if each not in usual and each[1] in known}


def _usual(pairing: Pairing, wrong: Collection[Pair]) -> set[tuple[Role, ...]]:
    doubtful = set(wrong).union(*map(pairing.before, wrong))
    return {_roles(pairing, each) for each in pairing.pairs if each not in doubtful}


def _roles(pairing: Pairing, pair: Pair) -> tuple[Role, ...]:
    parts = zip(pairing.sides, pair, strict=True)
    return tuple((*_role(side, x.key), x.layout.start, x.layout.length) for side, x in parts)


def _role(side: Side, key: Key) -> Role:
    """The same for a value in each of the repeated blocks."""
    name = re.sub(r"\d+(?=\.)", "*", key.module)
    return name, key.at, key.path, side.kind(key), bool(side.trace[key].alias_of)
