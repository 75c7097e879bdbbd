"""A badly wrong value resembles nothing. Its place in the graph pairs it."""

from collections.abc import Callable, Iterable, Iterator

from pyhookext.comparison.pairing import RELATED, Pair, Pairing
from pyhookext.comparison.trace import Key

# Only so many unpaired values after the last good pair are looked at.
_NEAREST = 64


def guesses(
    pairing: Pairing, wrong: Iterable[Pair], allowed: Callable[[Pair], bool]
) -> Iterator[Pair]:
    """Pairs on the way to each wrong one, the likeliest first."""
    counterparts: dict[Key, set[Key]] = {}
    for each in pairing.pairs:
        counterparts.setdefault(each.candidate.key, set()).add(each.reference.key)
    for pair in wrong:
        ours, theirs = (
            sorted(claims.span(part.key)[0], key=side.places.__getitem__)[:_NEAREST]
            for side, claims, part in zip(pairing.sides, pairing.claims, pair, strict=True)
        )
        yield from (
            list(filter(allowed, _namesakes(pairing, ours, theirs)))
            or list(filter(allowed, _first_steps(pairing, ours, theirs, counterparts)))
            or list(filter(allowed, _extra_step(pairing, pair, ours, theirs)))
        )


def _namesakes(pairing: Pairing, ours: list[Key], theirs: list[Key]) -> Iterator[Pair]:
    for key in ours:
        if key.at == "output" and key in theirs:
            is_new = not all(side.trace[key].alias_of for side in pairing.sides)
            yield from pairing.ways(key, key)[:is_new]


def _extra_step(pairing: Pairing, pair: Pair, ours: list[Key], theirs: list[Key]) -> list[Pair]:
    """What goes into a layer, where the reference's layer gets a paired value unchanged."""
    a, b = (part.key._replace(at="input", path="") for part in pair)
    are_layers = not any(
        any(x.owner(y.key).children()) for x, y in zip(pairing.sides, pair, strict=True)
    )
    if not (are_layers and a in ours and b in theirs):
        return []
    origin = pairing.candidate.trace[a].origin
    is_extra = origin in ours and pairing.reference.trace[b].origin not in theirs
    return pairing.ways(origin, b)[:is_extra]


def _first_steps(
    pairing: Pairing, ours: list[Key], theirs: list[Key], counterparts: dict[Key, set[Key]]
) -> list[Pair]:
    """Values of one size that are computed from the same pairs."""
    candidate, reference = pairing.sides
    starts = {key: pairing.of_reference.span(key)[1] for key in theirs}
    ranked = []
    for a in ours:
        value = candidate.trace[a]
        between, sources = pairing.of_candidate.span(a)
        steps = (candidate.trace[x] for x in between.intersection(ours))
        if value.is_discrete or any(not (x.alias_of or x.is_discrete) for x in steps):
            continue
        wanted = set().union(*(counterparts[each] for each in sources))
        for b in (x for x in theirs if starts[x] == wanted):
            same_kind = candidate.kind(a) == reference.kind(b)
            aliases = bool(value.alias_of) + bool(reference.trace[b].alias_of)
            # A layer that passes its input on stands for one of its kind, and Identity for any.
            stands_in = a.at == b.at == "output" and (same_kind or candidate.kind(a) == "Identity")
            if aliases > stands_in:
                continue
            for pair in pairing.ways(a, b, sliced=not aliases):
                ranked.append(((min(pairing.distance(pair), RELATED), not same_kind), pair))
    return [pair for _, pair in sorted(ranked, key=lambda each: each[0])]
