"""A badly wrong value resembles nothing. Its place in the graph pairs it."""

from collections.abc import Collection, Iterable, Iterator

from pyhookext.comparison.pairing import RELATED, Pair, Pairing
from pyhookext.comparison.values import Key


def guesses(pairing: Pairing, wrong: Iterable[Pair], barred: Collection[Key]) -> Iterator[Pair]:
    """Pairs on the way to each wrong one, the likeliest first. The `barred` keys get none."""
    places = [{key: n for n, key in enumerate(side.trace)} for side in pairing.sides]
    counterparts: dict[Key, set[Key]] = {}
    for each in pairing.pairs:
        counterparts.setdefault(each.candidate.key, set()).add(each.reference.key)
    for pair in wrong:
        ours, theirs = (
            sorted(claims.span(part.key)[0], key=order.__getitem__)
            for claims, part, order in zip(pairing.claims, pair, places, strict=True)
        )
        ours = [x for x in ours if pairing.candidate.trace[x].origin not in barred]
        named = [(key, key) for key in ours if key.at == "output" and key in theirs]
        inputs = tuple(part.key._replace(at="input", path="") for part in pair)
        of_leaves = all(
            part.key.at == "output" and not any(side.subject.modules[part.key.module].children())
            for side, part in zip(pairing.sides, pair, strict=True)
        )
        fed = [inputs] * (of_leaves and inputs[0] in ours and inputs[1] in theirs)
        yield from (
            _at_one_boundary(pairing, named)
            or _first_steps(pairing, ours, theirs, counterparts)
            or _at_one_boundary(pairing, fed)
        )


def _at_one_boundary(pairing: Pairing, keys: Iterable[tuple[Key, ...]]) -> list[Pair]:
    """One model may pass on a tensor where the other makes a new one, as dropout does."""
    found = []
    for a, b in keys:
        ours, theirs = pairing.candidate.trace[a], pairing.reference.trace[b]
        if not (ours.alias_of and theirs.alias_of):
            found += pairing.ways(a, b)[:1]
    return found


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
            if aliases and not (aliases == 1 and same_kind and a.at == b.at == "output"):
                continue
            for pair in pairing.ways(a, b, sliced=not aliases):
                ranked.append(((min(pairing.distance(pair), RELATED), not same_kind), pair))
    return [pair for _, pair in sorted(ranked, key=lambda each: each[0])]
