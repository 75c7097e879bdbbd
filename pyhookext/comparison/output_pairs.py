"""Pairs what the two models return, and what the user says belongs together."""

from collections.abc import Mapping

from pyhookext.comparison.pairing import RELATED, Pair, Pairing, Side
from pyhookext.comparison.sketches import Part
from pyhookext.comparison.trace import Key
from pyhookext.errors import InvalidValueError, suggestion


def given_pairs(candidate: Side, reference: Side, names: Mapping[str, str]) -> list[Pair]:
    """A name is a module's, for all its calls, with or without a path such as `:logits`."""
    pairing = Pairing(candidate, reference)
    for theirs, ours in names.items():
        if (
            _outputs(candidate, theirs)
            and _outputs(reference, ours)
            and not (_outputs(reference, theirs) and _outputs(candidate, ours))
        ):
            theirs, ours = ours, theirs  # noqa: PLW2901
        for keys in zip(_named(candidate, ours), _named(reference, theirs), strict=False):
            a, b = (
                key if key.is_result else side.trace[key].origin
                for side, key in zip(pairing.sides, keys, strict=True)
            )
            ways = pairing.ways(a, b, sliced=True)
            if not (ways and (ways[0] in pairing.pairs or any(map(pairing.add, ways)))):
                raise InvalidValueError(
                    f"pairs= maps {theirs!r}, of shape {reference.trace[b].shape}, to {ours!r}, "
                    f"of shape {candidate.trace[a].shape}. Expected one to be a reshape, a "
                    "permutation or a slice of the other, and neither to be in another pair."
                )
    return pairing.pairs


def _outputs(side: Side, name: str) -> list[Key]:
    return [x for x in side.trace if x.at == "output" and x.module + x.path == name]


def _named(side: Side, name: str) -> list[Key]:
    if found := _outputs(side, name):
        return found
    known = {x.module + x.path for x in side.trace if x.at == "output"}
    raise InvalidValueError(
        f"pairs= names {name!r}, which returned no tensor in the {side.runner.role}. It maps the "
        f"reference's names to the candidate's. {suggestion(name, known)}"
    )


def pair_results(pairing: Pairing, *, any_layout: bool) -> None:
    """By their places if the structures agree, so that two swapped results are a fault."""
    candidate, reference = pairing.sides
    ours, theirs = ([key for key in side.trace if key.is_result] for side in pairing.sides)

    def add(a: Key, b: Key) -> bool:
        if candidate.trace[a].shape == reference.trace[b].shape and not any_layout:
            return pairing.add(Pair(Part(a), Part(b)))
        return any(map(pairing.add, pairing.ways(a, b)[:1]))

    for key in set(ours) & set(theirs):
        if set(ours) == set(theirs) or not key.path[1:2].isdigit():
            add(key, key)
    ours, theirs = unpaired_results(pairing)
    parts = (x for key in theirs for x in reference.parts(key) if not x.layout.length)
    for _, pair in sorted(pairing.alike(map(Part, ours), parts, RELATED)):
        add(pair.candidate.key, pair.reference.key)
    ours, theirs = unpaired_results(pairing)
    for key in ours:
        any(add(key, other) for other in theirs)


def unpaired_results(pairing: Pairing) -> tuple[list[Key], list[Key]]:
    """The candidate's, and the reference's."""
    ours, theirs = (
        [
            key
            for key, x in side.trace.items()
            if key.is_result and not (x.optional or key in claims)
        ]
        for side, claims in zip(pairing.sides, pairing.claims, strict=True)
    )
    return ours, theirs
