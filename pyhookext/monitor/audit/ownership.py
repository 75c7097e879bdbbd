"""Parameters that get gradients, and that no optimizer updates.

Another optimizer may own what is in no group of ours, so only weights that stay the same count.
"""

from typing import NamedTuple

from pyhookext import torch_internals
from pyhookext.monitor.audit.conclusions import Conclusions
from pyhookext.monitor.audit.samples import Change, Sampled
from pyhookext.monitor.parameters import Parameters
from pyhookext.record.audit import Evidence

_KIND = "not_in_optimizer"
# Another optimizer's first step may have a learning rate of 0.
_FEWEST_SAMPLES = 3


class _Outsider(NamedTuple):
    since: int
    samples: int
    # Whether its gradient has changed, and so is no leftover of an earlier phase.
    gets_gradients: bool


class Ownership:
    def __init__(self, conclusions: Conclusions) -> None:
        self._conclusions = conclusions
        self._latest: dict[str, tuple[int, Change]] = {}
        # The latest sampled step after which each parameter is known to have changed.
        self.moved_after: dict[str, int] = {}
        self._outsiders: dict[str, _Outsider] = {}
        self._met: set[str] = set()
        # How many more steps in a row should be sampled.
        self.undecided = 0

    def follow(self, parameters: list[Sampled]) -> None:
        self.undecided = max(0, self.undecided - 1)
        if new := {each.name for each in parameters if _is_outside(each)} - self._met:
            self._met |= new
            self.undecided = _FEWEST_SAMPLES - 1

    def judge(self, step: int, changes: list[Change]) -> None:
        outsiders, owned = {}, []
        for change in changes:
            now, name = change.of, change.of.name
            then, earlier = self._latest.get(name, (step, change))
            self._latest[name] = step, change
            if earlier.of.holder != now.holder:
                self.moved_after.pop(name, None)
            elif earlier.weights_sum != change.weights_sum or earlier.of.version != now.version:
                self.moved_after[name] = then
            if now.group is not None or name in self.moved_after:
                owned.append(name)
            elif now.gradient:
                since, samples, gets = self._outsiders.get(name, _Outsider(step, 0, False))
                # The sample of a large embedding may hold nothing but zeros.
                gets |= (earlier.gradient_sum, earlier.of.gradient) != (
                    change.gradient_sum,
                    now.gradient,
                )
                outsiders[name] = _Outsider(since, samples + 1, gets)
        # An optimizer of master copies has none of the model's weights, and not all must move.
        if self.moved_after and all(each.of.group is None for each in changes):
            outsiders, owned = {}, [each.of.name for each in changes]
        self._outsiders = outsiders
        self._conclusions.clear(_KIND, owned)
        self._conclusions.add(
            _KIND,
            {
                name: Evidence(each.since)
                for name, each in outsiders.items()
                if each.samples >= _FEWEST_SAMPLES and each.gets_gradients
            },
        )

    def look_again(self, parameters: Parameters) -> None:
        """An optimizer that steps rarely may have had its first turn since the last sample."""
        if suspects := self._conclusions.standing(_KIND).keys() & self._latest.keys():
            found = parameters.find()
            now = {
                parameter.name: (id(holder), torch_internals.version(holder))
                for parameter, holder in zip(found.listing, found.holders, strict=True)
            }
            then = (self._latest[name][1].of for name in sorted(suspects & now.keys()))
            moved = [x.name for x in then if now[x.name] != (x.holder, x.version)]
            self._conclusions.clear(_KIND, moved)


def _is_outside(parameter: Sampled) -> bool:
    return parameter.group is None and parameter.gradient is not None
