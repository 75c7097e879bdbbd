"""Finds which of the candidate's values is which of the reference's.

A wrong pair can raise a false alarm, which `refinement` clears. It cannot hide a fault, since the
results are always paired.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from pyhookext.comparison.model_runner import ModelRunner
from pyhookext.comparison.pairing import CLOSE, RELATED, Pair, Pairing
from pyhookext.comparison.sketches import Part
from pyhookext.comparison.weights import Fingerprint, common_dtype, fingerprint, main_weight


class Matcher:
    """Pairs by values first. Past a gross fault they match nothing, and weights and names do."""

    def __init__(self, candidate: ModelRunner, reference: ModelRunner) -> None:
        self._dtype = common_dtype(candidate.model, reference.model)
        self._fingerprints: dict[tuple[str, str], Fingerprint | None] = {}

    def extend(
        self, pairing: Pairing, allowed: Callable[[Pair, float], bool], earlier: Iterable[Pair]
    ) -> None:
        """An `earlier` pair gives way only to a close match."""

        def add(proposals: Iterable[tuple[float, Pair]]) -> None:
            for pair in [pair for distance, pair in proposals if allowed(pair, distance)]:
                pairing.add(pair)

        sides, namesakes = pairing.sides, _by_names(pairing)
        if len(namesakes) + 1 == len(sides[0].runner.modules) == len(sides[1].runner.modules):
            add((0, each) for each in _of_one_architecture(pairing))
        # A view of an overwritten value is as close to the candidate's value as to its view.
        earlier = list(filter(pairing.can_hold, earlier))
        add((0, each) for each in earlier if pairing.distance(each) < CLOSE / 2)
        wholes = [[Part(key) for key in side.distinct] for side in sides]
        add(pairing.alike(wholes[0], wholes[1], CLOSE))
        ours, theirs = ([x for key in side.distinct for x in side.parts(key)] for side in sides)
        # One of the two is not sliced, and one is not permuted.
        unsliced = [[x for x in parts if not x.layout.length] for parts in (ours, theirs)]
        sliced = [
            [x for x in parts if x.layout.length and not x.layout.order] for parts in (ours, theirs)
        ]
        found = [
            *pairing.alike(wholes[0], theirs, RELATED),
            *pairing.alike(ours, wholes[1], RELATED),
        ]
        for a, b in ((sliced[0], unsliced[1]), (unsliced[0], sliced[1])):
            found += pairing.alike(a, b, CLOSE)
        for weight, modules in ((0.5, self._by_weights(pairing)), (0.7, namesakes)):
            found += [(weight * pairing.distance(x), x) for x in _at_boundaries(pairing, modules)]
        found.sort(key=lambda each: round(each[0], 4))
        add(each for each in found if each[0] < CLOSE / 2)
        add((0, each) for each in earlier)
        add(found)
        add((0, each) for each in _idle_in_one(pairing, namesakes))

    def _by_weights(self, pairing: Pairing) -> dict[str, str]:
        """Modules that share their weights with others, as fresh norms do, go in order."""
        groups: dict[Fingerprint | None, tuple[list[str], list[str]]] = {}
        for place, (side, claims) in enumerate(zip(pairing.sides, pairing.claims, strict=True)):
            loose = (x.module for x in side.distinct if x.at == "output" and x not in claims)
            for name in dict.fromkeys(loose):
                groups.setdefault(self._fingerprint(side.runner, name), ([], []))[place].append(
                    name
                )
        even = (
            names for known, names in groups.items() if known and len(names[0]) == len(names[1])
        )
        return {a: b for names in even for a, b in zip(*names, strict=True)}

    def _fingerprint(self, runner: ModelRunner, name: str) -> Fingerprint | None:
        if (runner.role, name) not in self._fingerprints:
            weight = main_weight(runner.modules[name])
            found = None if weight is None else fingerprint(weight, self._dtype)
            self._fingerprints[runner.role, name] = found
        return self._fingerprints[runner.role, name]


def _by_names(pairing: Pairing) -> dict[str, str]:
    ours, theirs = (side.runner.modules for side in pairing.sides)
    return {x: x for x, module in ours.items() if x and type(module) is type(theirs.get(x))}


def _at_boundaries(pairing: Pairing, modules: Mapping[str, str]) -> Iterator[Pair]:
    """The free values that go into or come out of modules that are counterparts."""
    ours, theirs = (side.trace for side in pairing.sides)
    for key, value in ours.items():
        other = key._replace(module=modules.get(key.module, key.module))
        if key.module in modules and other in theirs:
            a, b = value.origin, theirs[other].origin
            is_free = a not in pairing.of_candidate.parts and b not in pairing.of_reference.parts
            if is_free and a in ours and b in theirs and not value.is_discrete:
                yield from pairing.ways(a, b)[:1]


def _of_one_architecture(pairing: Pairing) -> Iterator[Pair]:
    """There a layer's name says which it is, even if it was loaded with another's weights."""
    ours, theirs = pairing.sides
    others = set(theirs.distinct)
    for key in ours.distinct:
        if (
            key.at == "output"
            and key in others
            and ours.trace[key].shape == theirs.trace[key].shape
        ):
            layer = ours.runner.modules[key.module]
            is_called_once = key._replace(call=1) not in ours.trace and not key.call
            if is_called_once and not any(layer.children()) and main_weight(layer) is not None:
                yield from pairing.ways(key, key)[:1]


def _idle_in_one(pairing: Pairing, modules: Mapping[str, str]) -> Iterator[Pair]:
    """A layer such as dropout may pass its input on in one model, and change it in the other."""
    ours, theirs = (side.trace for side in pairing.sides)
    for key, value in ours.items():
        if key.at == "output" and key.module in modules and key in theirs:
            pair = value, theirs[key]
            is_layer = not any(pairing.candidate.owner(key).children())
            if is_layer and sum(not x.alias_of for x in pair) == 1 and not value.is_discrete:
                yield from pairing.ways(key, key)[:1]
