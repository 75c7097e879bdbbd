"""Pairs of a value in the candidate and one in the reference, no part of either used twice."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from pyhookext.comparison.layouts import WHOLE, Shape, reshapes_to
from pyhookext.comparison.model_runner import ModelRunner
from pyhookext.comparison.sketches import Part, Sketches, mutually_nearest
from pyhookext.comparison.trace import Key, Trace, upstream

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

    runner: ModelRunner
    trace: Trace
    sketches: Sketches

    def shape(self, part: Part) -> Shape:
        return part.layout.shape(self.trace[part.key].shape)

    def parts(self, key: Key) -> list[Part]:
        return [Part(key, each) for each in self.sketches.layouts(key)]

    def owner(self, key: Key) -> nn.Module:
        return self.runner.modules[self.trace[key].owner]

    def kind(self, key: Key) -> str:
        return type(self.owner(key)).__name__

    @cached_property
    def places(self) -> dict[Key, int]:
        return {key: place for place, key in enumerate(self.trace)}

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
        self.by_reference: dict[Key, list[Pair]] = {}
        for pair in pairs:
            self.add(pair)

    def add(self, pair: Pair) -> bool:
        """Unless either part is taken, or is not in this run."""
        if not (self.can_hold(pair) and all(map(Claims.is_free, self.claims, pair))):
            return False
        for claims, part in zip(self.claims, pair, strict=True):
            claims.parts.setdefault(part.key, []).append(part)
        self.pairs.append(pair)
        self.by_reference.setdefault(pair.reference.key, []).append(pair)
        return True

    def can_hold(self, pair: Pair) -> bool:
        return all(
            part.key in side.trace and part.layout in side.sketches.layouts(part.key)
            for side, part in zip(self.sides, pair, strict=True)
        ) and self._fits(pair)

    def before(self, pair: Pair) -> list[Pair]:
        """The pairs whose values the reference computes this one from."""
        _, starts = self.of_reference.span(pair.reference.key)
        return [each for key in starts for each in self.by_reference[key]]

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
