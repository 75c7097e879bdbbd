"""Finds which of the candidate's values is which of the reference's.

A wrong pair can raise a false alarm, which `search` clears. It cannot hide a fault, since the
results are always paired.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from pyhookext.comparison.layouts import WHOLE, Shape, reshapes_to
from pyhookext.comparison.sketches import Part, Sketches, mutually_nearest
from pyhookext.comparison.subject import Subject
from pyhookext.comparison.values import Key, Trace, upstream
from pyhookext.comparison.weights import Fingerprint, common_dtype, fingerprint, main_weight

# Distances between sketches: the same but for drift, and a correlation of one half.
CLOSE, RELATED = 0.05, 1.0
# Fewer elements than this correlate by chance.
_FEW = 48


class Pair(NamedTuple):
    candidate: Part
    reference: Part


@dataclass
class Side:
    """What one run showed of a model."""

    subject: Subject
    trace: Trace
    sketches: Sketches

    def shape(self, part: Part) -> Shape:
        return part.layout.shape(self.trace[part.key].shape)

    def parts(self, key: Key) -> list[Part]:
        return [Part(key, each) for each in self.sketches.layouts(key)]

    def kind(self, key: Key) -> str:
        return type(self.subject.modules[self.trace[key].owner]).__name__

    @cached_property
    def distinct(self) -> list[Key]:
        """A result is paired as a result, and an alias only where nothing else explains a fault."""
        return [key for key, x in self.trace.items() if not (x.alias_of or key.is_result)]


class Claims:
    """The parts of one model's values that are in a pair."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self.parts: dict[Key, list[Part]] = {}

    def __contains__(self, key: object) -> bool:
        """Whether all of the value is paired."""
        parts = self.parts.get(key, [])  # type: ignore[call-overload]
        if not (parts and parts[0].layout.length):
            return bool(parts)
        width = self._side.trace[parts[0].key].shape[parts[0].layout.dim]
        return bool(sum(each.layout.length for each in parts) == width)

    def is_free(self, part: Part) -> bool:
        return not any(part.layout.overlaps(x.layout) for x in self.parts.get(part.key, ()))

    def span(self, key: Key) -> tuple[set[Key], set[Key]]:
        """The unpaired values on the way to `key`, and the paired ones that the way starts at."""
        before = upstream(self._side.trace, [key], lambda each: each not in self)
        return {x for x in before if x not in self}, {x for x in before if x in self.parts}


class Pairing:
    def __init__(self, candidate: Side, reference: Side, pairs: Iterable[Pair] = ()) -> None:
        self.sides = self.candidate, self.reference = candidate, reference
        self.claims = self.of_candidate, self.of_reference = Claims(candidate), Claims(reference)
        self.pairs: list[Pair] = []
        for pair in pairs:
            self.add(pair)

    def add(self, pair: Pair) -> bool:
        """Unless either part is taken, or is not in this run."""
        for side, claims, part in zip(self.sides, self.claims, pair, strict=True):
            is_there = part.key in side.trace and part.layout in side.sketches.layouts(part.key)
            if not (is_there and claims.is_free(part)):
                return False
        if not self._fits(pair):
            return False
        for claims, part in zip(self.claims, pair, strict=True):
            claims.parts.setdefault(part.key, []).append(part)
        self.pairs.append(pair)
        return True

    def distance(self, pair: Pair) -> float:
        a, b = (side.sketches.features([x]) for side, x in zip(self.sides, pair, strict=True))
        return min(float(torch.dist(a, b)), 2)

    def ways(self, candidate: Key, reference: Key, *, sliced: bool = False) -> list[Pair]:
        """In which these two values could be one, the likeliest first."""
        found = [
            pair
            for a in self.candidate.parts(candidate)
            for b in self.reference.parts(reference)
            if WHOLE in (a.layout, b.layout) and (sliced or not a.layout.length + b.layout.length)
            if self._fits(pair := Pair(a, b))
            and reshapes_to(self.candidate.shape(a), self.reference.shape(b))
        ]
        if len(found) > 1:
            found.sort(key=lambda each: min(self.distance(each), RELATED))
        return found

    def alike(
        self, candidates: Iterable[Part], references: Iterable[Part], limit: float
    ) -> Iterator[tuple[float, Pair]]:
        """The free parts that are each other's nearest, in execution order within each size."""
        groups: dict[tuple[int, bool], tuple[list[Part], list[Part]]] = {}
        for place, parts in enumerate((candidates, references)):
            side = self.sides[place]
            for part in filter(self.claims[place].is_free, parts):
                group = math.prod(side.shape(part)), side.trace[part.key].is_discrete
                groups.setdefault(group, ([], []))[place].append(part)
        for (size, is_discrete), (ours, theirs) in groups.items():
            if not (ours and theirs):
                continue
            a, b = self.candidate.sketches.features(ours), self.reference.sketches.features(theirs)
            for i, j, distance in mutually_nearest(a, b, CLOSE if size < _FEW else limit):
                pair = Pair(ours[i], theirs[j])
                if not is_discrete or self._mostly_equal(pair):
                    yield distance, pair

    def _mostly_equal(self, pair: Pair) -> bool:
        """Other indices could be out of the reference's range."""
        a, b = (side.sketches.samples(x) for side, x in zip(self.sides, pair, strict=True))
        return bool((a == b).double().mean() > 0.75)

    def _fits(self, pair: Pair) -> bool:
        a, b = (
            (math.prod(side.shape(part)), side.trace[part.key].is_discrete)
            for side, part in zip(self.sides, pair, strict=True)
        )
        return a == b


class Matcher:
    """Pairs by values first. Past a gross fault they match nothing, and weights and names do."""

    def __init__(self, candidate: Subject, reference: Subject) -> None:
        self._dtype = common_dtype(candidate.model, reference.model)
        self._fingerprints: dict[tuple[str, str], Fingerprint | None] = {}

    def extend(self, pairing: Pairing, allowed: Callable[[Pair], bool]) -> None:
        sides = pairing.sides
        wholes = [[Part(key) for key in side.distinct] for side in sides]
        for _, pair in list(pairing.alike(wholes[0], wholes[1], CLOSE)):
            if allowed(pair):
                pairing.add(pair)
        ours, theirs = ([x for key in side.distinct for x in side.parts(key)] for side in sides)
        proposals = [
            *pairing.alike(wholes[0], theirs, RELATED),
            *pairing.alike(ours, wholes[1], RELATED),
        ]
        for weight, modules in ((0.5, self._by_weights(pairing)), (0.7, _by_names(pairing))):
            for pair in _at_boundaries(pairing, modules):
                proposals.append((weight * pairing.distance(pair), pair))
        for _, pair in sorted(proposals, key=lambda each: round(each[0], 4)):
            if allowed(pair):
                pairing.add(pair)

    def _by_weights(self, pairing: Pairing) -> dict[str, str]:
        """Modules that share their weights with others, as fresh norms do, go in order."""
        groups: dict[Fingerprint | None, tuple[list[str], list[str]]] = {}
        for place, (side, claims) in enumerate(zip(pairing.sides, pairing.claims, strict=True)):
            loose = (x.module for x in side.distinct if x.at == "output" and x not in claims)
            for name in dict.fromkeys(loose):
                groups.setdefault(self._fingerprint(side.subject, name), ([], []))[place].append(
                    name
                )
        even = (
            names for known, names in groups.items() if known and len(names[0]) == len(names[1])
        )
        return {a: b for names in even for a, b in zip(*names, strict=True)}

    def _fingerprint(self, subject: Subject, name: str) -> Fingerprint | None:
        if (subject.role, name) not in self._fingerprints:
            weight = main_weight(subject.modules[name])
            found = None if weight is None else fingerprint(weight, self._dtype)
            self._fingerprints[subject.role, name] = found
        return self._fingerprints[subject.role, name]


def _by_names(pairing: Pairing) -> dict[str, str]:
    ours, theirs = (side.subject.modules for side in pairing.sides)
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
