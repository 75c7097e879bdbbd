"""Turns the wrong pairs into the modules that are at fault, each with what is known of why."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from pyhookext.comparison import causes
from pyhookext.comparison.pairing import Pair
from pyhookext.comparison.precision import FLOAT16, precision_of
from pyhookext.comparison.scores import Score
from pyhookext.comparison.search import Search
from pyhookext.comparison.values import Key, common_ancestor, span_precisions
from pyhookext.comparison.weights import common_dtype
from pyhookext.reports.table import label
from pyhookext.text import counted

# Rounding alone rarely reaches this ratio, so a differing eps needs no more to be a fault.
_WITH_EVIDENCE = 3


@dataclass
class Fault:
    module: str
    pair: Pair
    last_good: str | None = None
    causes: list[str] = field(default_factory=list)


class Blame:
    def __init__(self, search: Search) -> None:
        self._search, self._pairing = search, search.pairing
        self._ours, self._theirs = self._pairing.sides
        self._places = {key: place for place, key in enumerate(self._ours.trace)}
        self._precisions = span_precisions(self._ours.trace, self._pairing.of_candidate)
        models = (side.subject.model for side in self._pairing.sides)
        self._weights = causes.Weights(self._theirs.subject, common_dtype(*models))
        # The right pairs whose modules have another eps, and the sentence that says so.
        self.other_eps = {x: y for x in search.scores if (y := self._settings(x).get("eps"))}
        evident = (x for x in self.other_eps if search.scores[x].ratio > _WITH_EVIDENCE)
        self.wrong = {*search.wrong, *evident}
        self._wrong_keys = {each.candidate.key for each in self.wrong}

    def faults(self) -> list[Fault]:
        found: dict[str, Fault] = {}
        doubtful = self.wrong & self._search.guessed
        for pair in sorted(self.wrong, key=lambda each: self._places[each.candidate.key]):
            fault = self._fault(pair)
            if not (
                found and not fault.causes and doubtful.intersection(self._search.before(pair))
            ):
                found.setdefault(fault.module, fault)
        return list(found.values())

    def _fault(self, pair: Pair) -> Fault:
        trace, key = self._ours.trace, pair.candidate.key
        _, starts = self._pairing.of_candidate.span(key)
        good = [
            x for x in starts - self._wrong_keys if not trace[x].is_discrete
        ] or starts - self._wrong_keys
        last_good = max(good, key=self._places.__getitem__, default=None)
        module = common_ancestor(trace[x].owner for x in self._steps(pair, 0))
        fault = Fault(module, pair, last_good and str(last_good))
        score = self._search.scores[pair]
        actual = score.precision if self._ours.subject.recipe else self._precisions[key]
        if actual > score.precision and score.error < 4 * actual.epsilon:
            fault.module = self._outermost_in_dtype(module)
            fault.causes.append(
                f"It computes in the dtype {actual.name}, and most of the model in "
                f"{score.precision.name}. If that is meant, pass precision=torch.{actual.name}."
            )
        else:
            fault.causes += self._causes(pair, module)
            fault.causes += symptoms(score) if score.nonfinite or not fault.causes else ()
        return fault

    def _steps(self, pair: Pair, place: int) -> list[Key]:
        """The value, and the unpaired ones before it. Masks and tables from outside do not count."""
        trace, claims = self._pairing.sides[place].trace, self._pairing.claims[place]
        key = pair[place].key
        unpaired, starts = claims.span(key)
        made = [x for x in (*unpaired, key) if not trace[x].alias_of]
        floats = {x for x in starts if not trace[x].is_discrete}
        on_the_way = (x for x in made if x == key or not floats or floats & claims.span(x)[1])
        return [x for x in on_the_way if x == key or not trace[x].is_discrete] or [key]

    def _counterpart(self, pair: Pair) -> tuple[nn.Module, nn.Module]:
        a, b = (
            side.subject.modules[common_ancestor(side.trace[x].owner for x in self._steps(pair, n))]
            for n, side in enumerate(self._pairing.sides)
        )
        return a, b

    def _settings(self, pair: Pair) -> dict[str, str]:
        a, b = (
            side.subject.modules[side.trace[part.key].owner]
            for side, part in zip(self._pairing.sides, pair, strict=True)
        )
        return causes.settings(a, b) if hasattr(a, "eps") or hasattr(a, "variance_epsilon") else {}

    def _causes(self, pair: Pair, module: str) -> Iterator[str]:
        ours, theirs = self._counterpart(pair)
        mine, others = (
            [x for x in self._steps(pair, n) if x.at == "output" and not side.trace[x].alias_of]
            for n, side in enumerate(self._pairing.sides)
        )
        is_leaf = not any(ours.children())
        passed_on = self._theirs.trace[pair.reference.key].alias_of is not None
        comparable = is_leaf == (not any(theirs.children())) and (
            not passed_on or type(ours) is type(theirs)
        )
        yield from causes.mode(ours, theirs if comparable else None)
        if comparable:
            yield from causes.settings(ours, theirs).values()
            yield from self._weights.differences(ours, theirs, (pair[0].layout, pair[1].layout))
            has_weights = any(True for each in (ours, theirs) for _ in each.parameters())
            if is_leaf and not has_weights and type(ours) is not type(theirs):
                yield f"It is {type(ours).__name__}, and the reference's is {type(theirs).__name__}."
        elif others and not mine:
            names = ", ".join(
                f"{label(x.module)} ({self._theirs.kind(x)})" for x in sorted(others)[:3]
            )
            yield f"Here the reference runs {names}, which has no counterpart."
        elif passed_on and is_leaf:
            yield "The reference has no such step."

    def _outermost_in_dtype(self, name: str) -> str:
        """A block that was cast is one fault, and not one for each of its layers."""
        modules, main = self._ours.subject.modules, self._search.main_precision
        while name:
            parent = name.rpartition(".")[0]
            dtypes = {
                each.dtype for each in modules[parent].parameters() if each.is_floating_point()
            }
            own = list(modules[name].parameters())
            if not dtypes or min(map(precision_of, dtypes)) <= main:
                break
            if own and len(own) == len(list(modules[parent].parameters())):
                break
            name = parent
        return name


def symptoms(score: Score) -> Iterator[str]:
    if score.nonfinite:
        overflow = " float16 overflows at 65,504." * (score.precision == FLOAT16)
        yield f"At {counted(score.nonfinite, 'place')} only one of the two is NaN or infinite.{overflow}"
    elif score.factor:
        yield f"It gives {score.factor:.4g} times what the reference gives."
