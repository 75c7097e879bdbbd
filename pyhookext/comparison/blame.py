"""Turns the wrong pairs into the modules that are at fault, each with what is known of why."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn

from pyhookext.comparison import causes
from pyhookext.comparison.alignment import Alignment
from pyhookext.comparison.pairing import Pair
from pyhookext.comparison.precision import FLOAT16, precision_of
from pyhookext.comparison.refinement import UNUSUAL
from pyhookext.comparison.roles import mismatched
from pyhookext.comparison.scores import Score
from pyhookext.comparison.trace import Key, common_ancestor, span_precisions
from pyhookext.comparison.weights import common_dtype
from pyhookext.reports.table import label
from pyhookext.text import counted

_MOST_NAMED = 3


@dataclass
class Fault:
    module: str
    pair: Pair
    last_good: str | None = None
    causes: list[str] = field(default_factory=list)


class Blame:
    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self._pairing = alignment, alignment.pairing
        self._ours, self._theirs = self._pairing.sides
        self._precisions = span_precisions(self._ours.trace, self._pairing.of_candidate)
        models = (side.runner.model for side in self._pairing.sides)
        self._weights = causes.Weights(self._theirs.runner, common_dtype(*models))
        # The pairs whose modules have another eps. With that evidence a smaller error is a fault.
        self.other_eps = {
            x: y for x in alignment.scores if (y := causes.other_eps(*self._owners(x)))
        }
        self.wrong = {*alignment.wrong, *self.other_eps.keys() & alignment.past(UNUSUAL)}
        self._wrong_keys = {each.candidate.key for each in self.wrong}

    def faults(self) -> list[Fault]:
        found: dict[str, Fault] = {}
        strays, cast = mismatched(self._pairing, self.wrong), set[str]()
        doubtful = strays | (self.wrong & self._alignment.guessed)
        for pair in sorted(self.wrong, key=lambda each: self._ours.places[each.candidate.key]):
            module = common_ancestor(self._ours.trace[x].owner for x in self._steps(pair, 0))
            fault = Fault(module, pair, self._last_good(pair))
            if pair in strays and _is_within(module, found):
                continue
            if slip := self._slip_in_dtype(pair):
                fault.module, fault.causes = self._outermost_in_dtype(module), [slip]
                if _is_within(fault.module, cast):
                    continue
                cast.add(fault.module)
            elif set_otherwise := self._set_otherwise_on_the_way(pair, module):
                fault.module, fault.causes = set_otherwise
            else:
                fault.causes, score = list(self._causes(pair)), self._alignment.scores[pair]
                if found and not fault.causes and doubtful.intersection(self._pairing.before(pair)):
                    continue
                fault.causes += symptoms(score) if score.nonfinite or not fault.causes else ()
                fault.causes = fault.causes or list(self._other_inputs(pair))
            found.setdefault(fault.module, fault)
        return list(found.values())

    def _set_otherwise_on_the_way(self, pair: Pair, module: str) -> tuple[str, list[str]] | None:
        """Wrong indices, and tensors of another shape, have no pair that would show the fault."""
        unpaired, _ = self._pairing.of_candidate.span(pair.candidate.key)
        for key in sorted(unpaired, key=self._ours.places.__getitem__):
            value, ours = self._ours.trace[key], self._ours.owner(key)
            theirs = self._theirs.runner.modules.get(value.owner)
            if value.alias_of or value.owner == module or type(ours) is not type(theirs):
                continue
            if theirs is not None and (found := causes.settings(ours, theirs)):
                return value.owner, list(found.values())
        return None

    def _last_good(self, pair: Pair) -> str | None:
        trace = self._ours.trace
        good = self._pairing.of_candidate.span(pair.candidate.key)[1] - self._wrong_keys
        ranked = ((not trace[x].is_discrete, self._ours.places[x], str(x)) for x in good)
        return max(ranked)[2] if good else None

    def _steps(self, pair: Pair, place: int) -> list[Key]:
        """The value, and the unpaired ones before it. Masks and tables from aside do not count."""
        side, key = self._pairing.sides[place], pair[place].key
        unpaired, starts = self._pairing.claims[place].span(key)
        reached = {x for x in starts if not side.trace[x].is_discrete} or starts
        steps = []
        for each in sorted({*unpaired, key}, key=side.places.__getitem__):
            value = side.trace[each]
            if each == key or (value.sources & reached and not value.is_discrete):
                reached.add(each)
                steps += [each] * (not value.alias_of)
        return steps or [key]

    def _owners(self, pair: Pair) -> tuple[nn.Module, nn.Module]:
        return self._ours.owner(pair.candidate.key), self._theirs.owner(pair.reference.key)

    def _causes(self, pair: Pair) -> Iterator[str]:
        steps = [self._steps(pair, place) for place in (0, 1)]
        ours, theirs = (
            side.runner.modules[common_ancestor(side.trace[each].owner for each in keys)]
            for side, keys in zip(self._pairing.sides, steps, strict=True)
        )
        layers = [
            [x for x in keys if not (side.trace[x].alias_of or any(side.owner(x).children()))]
            for side, keys in zip(self._pairing.sides, steps, strict=True)
        ]
        is_layer = not any(ours.children())
        passed_on = self._theirs.trace[pair.reference.key].alias_of is not None
        is_extra = passed_on and is_layer and type(ours) is not type(theirs)
        are_alike = is_layer == (not any(theirs.children())) and not is_extra
        yield from causes.mode(ours, theirs if are_alike else None)
        if are_alike:
            yield from causes.settings(ours, theirs).values()
            yield from self._weights.differences(ours, theirs, (pair[0].layout, pair[1].layout))
            yield from causes.other_type(ours, theirs) if is_layer else ()
        elif is_extra:
            yield "The reference has no such step."
        elif len(layers[1]) > len(layers[0]):
            names = [f"{label(x.module)!r} ({self._theirs.kind(x)})" for x in layers[1]]
            more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
            yield f"In its place the reference runs {', then '.join(names[:_MOST_NAMED])}{more}."

    def _other_inputs(self, pair: Pair) -> Iterator[str]:
        pairing = self._pairing
        ours = pairing.of_candidate.span(pair.candidate.key)[1]
        theirs = {each.candidate.key for each in pairing.before(pair)}
        extra, missing = (
            sorted(str(x) for x in keys if not self._ours.trace[x].is_discrete)
            for keys in (ours - theirs, theirs - ours)
        )
        if len(extra) == len(missing) == 1:
            yield f"It reads {extra[0]!r}, where the reference reads what is here {missing[0]!r}."

    def _slip_in_dtype(self, pair: Pair) -> str | None:
        score, actual = self._alignment.scores[pair], self._precisions[pair.candidate.key]
        if (
            self._ours.runner.recipe
            or actual <= score.precision
            or score.error > 8 * actual.epsilon
        ):
            return None
        return (
            f"It computes in the dtype {actual.name}, and most of the model in "
            f"{score.precision.name}. If that is meant, pass precision=torch.{actual.name}."
        )

    def _outermost_in_dtype(self, name: str) -> str:
        """A block that was cast is one fault, and not one for each of its layers."""
        modules, main = self._ours.runner.modules, self._alignment.main_precision
        while name:
            parent = name.rpartition(".")[0]
            own, all_ = (list(modules[each].parameters()) for each in (name, parent))
            finest = min((precision_of(each.dtype) for each in all_), default=main)
            if finest <= main or len(own) == len(all_):
                break
            name = parent
        return name


def _is_within(module: str, others: Iterable[str]) -> bool:
    return any(common_ancestor([each, module]) == each for each in others)


def symptoms(score: Score) -> Iterator[str]:
    if score.nonfinite:
        yield f"At {counted(score.nonfinite, 'place')} only one of the two is NaN or infinite."
        yield from ["float16 overflows past 65,504."] * (score.precision == FLOAT16)
    elif score.factor:
        yield f"It gives {score.factor:.4g} times what the reference gives."
