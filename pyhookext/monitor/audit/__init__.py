"""The audit of the optimizer: whether its steps change the weights as they should.

Each step gets a few checks on the host. A few steps also have their weights and gradients sampled.
"""

import functools
import math
from operator import attrgetter

import torch
from torch import Tensor

from pyhookext.kernels.streams import is_capturing
from pyhookext.monitor.audit.conclusions import Conclusions
from pyhookext.monitor.audit.eval_mode import EvalMode
from pyhookext.monitor.audit.missing_gradients import MissingGradients
from pyhookext.monitor.audit.ownership import Ownership
from pyhookext.monitor.audit.samples import SampledStep
from pyhookext.monitor.audit.stacked_experts import StackedExperts
from pyhookext.monitor.audit.stale_gradients import StaleGradients
from pyhookext.monitor.audit.updates import Updates
from pyhookext.monitor.learning_rates import learning_rates
from pyhookext.monitor.parameters import Parameters
from pyhookext.monitor.reader import Reader
from pyhookext.monitor.recorder import Recorder
from pyhookext.monitor.transfers import Transfers

# Most faults are there from the start, so the gap between sampled steps grows from 1 to this.
_LONGEST_GAP = 100
# A learning rate this far above any that was sampled is sampled at once.
_RATE_JUMP = 4
_GRADIENT = attrgetter("grad")


class Audit:
    """Counts only the steps that are applied. It holds no parameter from one step to the next."""

    def __init__(self, recorder: Recorder, reader: Reader, parameters: Parameters) -> None:
        self._recorder, self._reader, self._parameters = recorder, reader, parameters
        self._transfers = Transfers()
        self._start()

    def _start(self) -> None:
        carried = self._reader.carried
        conclusions = Conclusions(self._recorder, carried.events if carried else ())
        self._ownership, self._updates = Ownership(conclusions), Updates(conclusions)
        self._missing, self._experts = MissingGradients(conclusions), StackedExperts(conclusions)
        self._stale = StaleGradients(conclusions, self._transfers)
        self._eval_mode = EvalMode(conclusions, self._parameters)
        self._steps = self._next_sample = 0
        self._highest_rate = 0.0
        self._sampled: SampledStep | None = None

    def reset(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        self.finish()
        self._stale.unhook()

    def finish(self) -> None:
        """Call before the events are read. It waits for the device."""
        self._transfers.finish()
        self._ownership.look_again(self._parameters)

    def before_update(self, optimizer: torch.optim.Optimizer, first: bool) -> None:
        """Unless it is the `first` call of the step, the optimizer has run its closure again."""
        if not first and self._sampled:
            self._sampled.searches = True
        recorder, self._sampled = self._recorder, None if first else self._sampled
        if not first or any(is_capturing(device) for device, _ in recorder.tables):
            return
        if recorder.suspended:
            self._stale.unhook()
            return
        if not self._steps:
            self._start()  # A state may have been loaded since.
        self._transfers.poll()
        step = recorder.step
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        gradients = list(map(_GRADIENT, weights))
        rates = [*map(_on_host, learning_rates(optimizer))]
        highest = max((each for each in rates if each is not None), default=0)

        more_missing = self._missing.notice(step, weights, gradients)
        due = (
            self._steps >= self._next_sample
            or highest > _RATE_JUMP * self._highest_rate
            or more_missing
            or self._ownership.undecided
            or self._experts.undecided
        )
        if self._steps >= self._next_sample:
            self._next_sample += min(max(1, self._steps // 2), _LONGEST_GAP)
        if due:
            found = self._parameters.find()
            self._highest_rate = max(highest, self._highest_rate)
            self._sampled = SampledStep(step, found, optimizer, rates)
            self._missing.follow(self._sampled.parameters)
            self._updates.follow(self._sampled.parameters)
            self._ownership.follow(self._sampled.parameters)
            self._stale.follow(gradients)
            self._eval_mode.follow(found)
        self._missing.check(step)
        self._updates.check_rates(step, rates)
        self._stale.check(step, weights, gradients, self._missing.names)
        self._eval_mode.check(step, weights, gradients)
        self._steps += 1

    def after_update(self, applied: bool) -> None:
        sampled, self._sampled = self._sampled, None
        if applied and sampled:
            self._transfers.send(sampled.finish(), functools.partial(self._judge, sampled))

    def _judge(self, sampled: SampledStep, tensors: list[Tensor]) -> None:
        if changes := sampled.changes(tensors):
            self._ownership.judge(sampled.step, changes)
            self._updates.judge(sampled, changes)
            self._experts.judge(sampled.step, changes)
            self._missing.judge(sampled.step, changes, self._ownership.moved_after)


def _on_host(rate: object) -> float | None:
    if isinstance(rate, Tensor):
        rate = rate.item() if rate.is_cpu else None
    return float(rate) if isinstance(rate, float | int) and math.isfinite(rate) else None
