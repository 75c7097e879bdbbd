"""Experts that share one weight tensor. No hook sees which of them run, but its gradient does."""

from typing import NamedTuple

from pyhookext.monitor.audit.conclusions import Conclusions
from pyhookext.monitor.audit.samples import Change
from pyhookext.record.audit import Evidence

_KIND = "idle_experts"
# A router that has never used this share of its experts may have too few tokens for them.
_BUSY_SHARE = 0.75
# docs/findings.md has the measurements behind these.
_COLLAPSED_SHARE, _COLLAPSED_COUNT = 0.25, 2
_FEWEST_SAMPLES = 8


class _Collapse(NamedTuple):
    since: int
    samples: int
    # In any of those samples.
    used: list[bool]


class StackedExperts:
    def __init__(self, conclusions: Conclusions) -> None:
        self._conclusions = conclusions
        self._were_busy: set[str] = set()
        self._collapses: dict[str, _Collapse] = {}

    @property
    def undecided(self) -> bool:
        return any(each.samples < _FEWEST_SAMPLES for each in self._collapses.values())

    def judge(self, step: int, changes: list[Change]) -> None:
        earlier, self._collapses = self._collapses, {}
        for name, now in ((x.of.name, x.experts) for x in changes if any(x.experts)):
            if sum(now) >= _BUSY_SHARE * len(now):
                self._were_busy.add(name)
            since, samples, before = earlier.get(name, _Collapse(step, 0, now))
            if name not in self._were_busy or not _has_collapsed(used := [*map(max, now, before)]):
                self._conclusions.clear(_KIND, [name])
                continue
            self._collapses[name] = _Collapse(since, samples + 1, used)
            if samples + 1 >= _FEWEST_SAMPLES:
                self._conclusions.add(_KIND, {name: Evidence(since, 1 - sum(used) / len(used))})


def _has_collapsed(used: list[bool]) -> bool:
    return sum(used) <= max(_COLLAPSED_SHARE * len(used), min(_COLLAPSED_COUNT, len(used) // 2))
