"""Experts that share one weight tensor. No hook sees which of them run, but its gradient does."""

from pyhookext.monitor.audit.conclusions import Conclusions
from pyhookext.monitor.audit.samples import Change
from pyhookext.record.audit import Evidence

_KIND = "idle_experts"
# A router that has never used this share of its experts may have too few tokens for them.
_BUSY_SHARE = 0.75
# docs/findings.md has the measurements behind these.
_COLLAPSED_SHARE, _COLLAPSED_COUNT = 0.25, 2


class StackedExperts:
    def __init__(self, conclusions: Conclusions) -> None:
        self._conclusions = conclusions
        # Of those that were busy once: the latest sampled step, and which were used in it.
        self._latest: dict[str, tuple[int, list[bool]]] = {}
        # Whether one more sample would settle it.
        self.undecided = False

    def judge(self, step: int, changes: list[Change]) -> None:
        self.undecided = False
        for name, used in ((x.of.name, x.experts) for x in changes if any(x.experts)):
            if name in self._latest:
                since, earlier = self._latest[name]
                if _has_collapsed(either := list(map(max, used, earlier))):
                    idle = Evidence(since, 1 - sum(either) / len(either))
                    self._conclusions.add(_KIND, {name: idle})
                else:
                    self._conclusions.clear(_KIND, [name])
                self.undecided |= _has_collapsed(used) and not _has_collapsed(earlier)
            if name in self._latest or sum(used) >= _BUSY_SHARE * len(used):
                self._latest[name] = step, used


def _has_collapsed(used: list[bool]) -> bool:
    return sum(used) <= max(_COLLAPSED_SHARE * len(used), min(_COLLAPSED_COUNT, len(used) // 2))
