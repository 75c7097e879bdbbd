"""The optimizer's parameters that get no gradient. The record tells whether their layers ran."""

from dataclasses import dataclass

from torch import Tensor

from pyhookext.monitor.audit.conclusions import Conclusions
from pyhookext.monitor.audit.samples import Change, Sampled
from pyhookext.record.audit import Evidence

# A layer that gets a gradient now and then, as one task's head does, must have been without for
# this many steps, and this many times longer than ever before.
_FEWEST_STEPS, _PAST_LONGEST = 3, 4


@dataclass
class _Gap:
    since: int
    # In the audit's own count of steps.
    start: int
    due: int


class MissingGradients:
    def __init__(self, conclusions: Conclusions) -> None:
        self._conclusions = conclusions
        # All by the `id` of what the optimizer has, which under FSDP1 holds several parameters.
        self.names: dict[int, list[str]] = {}
        self._gaps: dict[int, _Gap] = {}
        self._longest: dict[int, int] = {}
        self._updated_elsewhere: set[int] = set()
        self._steps = self._most = 0
        self._next_due: int | None = None

    def notice(self, step: int, weights: list[Tensor], gradients: list[Tensor | None]) -> bool:
        """Returns whether more parameters lack a gradient than ever before."""
        pairs = zip(weights, gradients, strict=True)
        missing = {id(weight) for weight, each in pairs if each is None and weight.requires_grad}
        gaps, now = self._gaps, self._steps
        self._steps += 1
        if missing == gaps.keys():
            return False
        ended = gaps.keys() - missing
        for key in ended:
            self._longest[key] = max(self._longest.get(key, 0), now - gaps.pop(key).start)
        self._conclusions.clear("missing_gradient", self._names_of(ended))
        for key in missing - gaps.keys():
            wait = max(_FEWEST_STEPS, _PAST_LONGEST * self._longest.get(key, 0))
            gaps[key] = _Gap(step, now, now + wait if now else 0)
        self._next_due = min((each.due for each in gaps.values()), default=None)
        most, self._most = self._most, max(self._most, len(missing))
        return len(missing) > most

    def follow(self, parameters: list[Sampled]) -> None:
        self.names = {}
        for each in parameters:
            self.names.setdefault(each.holder, []).append(each.name)
        lacking = {*self._names_of(self._gaps.keys() - self._updated_elsewhere)}
        standing = self._conclusions.standing("missing_gradient")
        self._conclusions.clear("missing_gradient", [x for x in standing if x not in lacking])
        self._next_due = 0 if self._gaps else None

    def check(self, step: int) -> None:
        if self._next_due is None or self._steps < self._next_due:
            return
        due = {key: gap for key, gap in self._gaps.items() if gap.due <= self._steps}
        waiting = (gap.due for key, gap in self._gaps.items() if key not in due)
        self._next_due = min(waiting, default=None)
        # A layer may well leave one of its parameters unused.
        served = {*map(_layer_of, self._names_of(self.names.keys() - self._gaps.keys()))}
        found = {
            name: Evidence(gap.since)
            for key, gap in due.items()
            for name in self.names.get(key, ())
            if key not in self._updated_elsewhere and _layer_of(name) not in served
        }
        self._conclusions.add("missing_gradient", found)

    def judge(self, step: int, changes: list[Change], moved_after: dict[str, int]) -> None:
        grouped = [each for each in changes if each.of.group is not None]
        # As a teacher's moving average is, or weights whose gradient is kept somewhere else.
        for each in (each.of for each in grouped if each.of.holder in self._gaps):
            if moved_after.get(each.name, -1) >= self._gaps[each.holder].since:
                self._updated_elsewhere.add(each.holder)
        self._conclusions.clear("missing_gradient", self._names_of(self._updated_elsewhere))

        # zero_grad(set_to_none=False) leaves zeros where there would be no gradient.
        zero = {x.of.name: Evidence(step) for x in grouped if not x.pushed and x.of.fan_in}
        standing = self._conclusions.standing("zero_gradient")
        self._conclusions.clear("zero_gradient", [name for name in standing if name not in zero])
        self._conclusions.add("zero_gradient", zero)

    def _names_of(self, keys: set[int]) -> list[str]:
        return sorted(name for key in keys for name in self.names.get(key, ()))


def _layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]
