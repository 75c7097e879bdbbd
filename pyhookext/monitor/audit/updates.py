"""Updates that are too large, and updates that change nothing. Each group is judged by itself."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from pyhookext.monitor.audit.conclusions import Conclusions
from pyhookext.monitor.audit.samples import Change, Sampled, SampledStep
from pyhookext.record.audit import Evidence

# docs/findings.md has the measurements behind these.
_LARGE_SHARE = 0.5
# Weights that start small or at zero count as this over the root of their fan-in, which is about
# what torch's own layers start with.
_LEAST_SIZE = 0.5
_LOST_SHARE = 0.8
# In float32, a gradient that starts tiny is the likelier cause, and it may yet wake up.
_LOST_SAMPLES, _LOST_SAMPLES_IN_FULL_PRECISION = 3, 7
# Adam's first updates are its largest, so in 16 bits they prove nothing.
_EARLY_SAMPLES = 7
_STEPS_AT_ZERO = 5


@dataclass
class _Group:
    # Those with a gradient, in the latest sampled step.
    names: list[str] = field(default_factory=list)
    zero_since: int = 0
    steps_at_zero: int = 0
    large_since: int | None = None
    highest_rate: float = 0
    lost_since: int = 0
    lost_samples: int = 0
    samples: int = 0
    has_updated: bool = False


class Updates:
    def __init__(self, conclusions: Conclusions) -> None:
        self._conclusions = conclusions
        self._groups: defaultdict[int, _Group] = defaultdict(_Group)

    def follow(self, parameters: list[Sampled]) -> None:
        for group in self._groups.values():
            group.names = []
        for each in parameters:
            if each.group is not None and each.gradient:
                self._groups[each.group].names.append(each.name)

    def check_rates(self, step: int, rates: list[float | None]) -> None:
        """A warm-up starts at 0 and a decay ends there, but neither stays."""
        if 0 not in rates and not self._conclusions.standing("zero_rate"):
            for group in self._groups.values():
                group.steps_at_zero = 0
            return
        for number, rate in enumerate(rates):
            group = self._groups[number]
            if rate != 0:
                group.steps_at_zero = 0
                self._conclusions.clear("zero_rate", group.names)
                continue
            group.zero_since = group.zero_since if group.steps_at_zero else step
            group.steps_at_zero += 1
            if group.steps_at_zero == _STEPS_AT_ZERO:
                self._add_zero_rate(group)

    def _add_zero_rate(self, group: _Group) -> None:
        evidence = Evidence(group.zero_since, 0, 0)
        self._conclusions.add("zero_rate", dict.fromkeys(group.names, evidence))

    def judge(self, sampled: SampledStep, changes: list[Change]) -> None:
        # Biases and scales start at 0 or 1, so their size says nothing about their updates'.
        matrices: defaultdict[int, list[Change]] = defaultdict(list)
        for each in changes:
            usable = each.of.gradient and each.pushed and math.isfinite(each.size + each.update)
            if each.of.group is not None and each.of.fan_in and usable:
                matrices[each.of.group].append(each)
        for number, own in matrices.items():
            group, rate = self._groups[number], sampled.rates[number]
            if group.steps_at_zero > _STEPS_AT_ZERO:
                self._add_zero_rate(group)
            if not sampled.searches:
                self._judge_size(sampled.step, group, rate, own)
                self._judge_rounding(sampled.step, group, rate, own)

    def _judge_size(self, step: int, group: _Group, rate: float | None, own: list[Change]) -> None:
        """One layer's update may well be large, as the first layer's is early under SGD."""
        shares = {each.of.name: share_of_size(each) for each in own}
        large = {name: share for name, share in shares.items() if share >= _LARGE_SHARE}
        since = step if group.large_since is None else group.large_since
        group.large_since = since if large else None
        known = self._conclusions.standing("large_updates").keys() & shares.keys()
        if statistics.median(shares.values()) >= _LARGE_SHARE and not known:
            found = {name: Evidence(since, share, rate) for name, share in large.items()}
            self._conclusions.add("large_updates", found)

    def _judge_rounding(
        self, step: int, group: _Group, rate: float | None, own: list[Change]
    ) -> None:
        """A group that has once been updated is taken to have converged when it no longer is."""
        shares = {each.of: each.unchanged / each.pushed for each in own}
        highest, group.highest_rate = group.highest_rate, max(group.highest_rate, rate or 0)
        in_16_bits = any(each.dtype.itemsize == 2 for each in shares)
        group.samples += 1
        if group.has_updated or statistics.median(shares.values()) < _LOST_SHARE:
            group.has_updated |= not in_16_bits or group.samples > _EARLY_SAMPLES
            group.lost_samples = 0
            self._conclusions.clear("lost_updates", (each.name for each in shares))
            return
        # During a warm-up, or at the end of a decay, the rate is meant to be too small.
        if rate is not None and (rate == 0 or (highest and not highest / 2 <= rate <= highest)):
            group.lost_samples = 0
            return
        group.lost_since = group.lost_since if group.lost_samples else step
        group.lost_samples += 1
        if group.lost_samples >= (_LOST_SAMPLES if in_16_bits else _LOST_SAMPLES_IN_FULL_PRECISION):
            found = {
                each.name: Evidence(group.lost_since, share, rate, _name_of(each))
                for each, share in shares.items()
                if share >= _LOST_SHARE
            }
            self._conclusions.add("lost_updates", found)


def share_of_size(change: Change) -> float:
    return change.update / max(change.size, _LEAST_SIZE / math.sqrt(change.of.fan_in))


def _name_of(parameter: Sampled) -> str:
    return str(parameter.dtype).removeprefix("torch.")
