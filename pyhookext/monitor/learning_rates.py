"""Records each parameter group's learning rate, as a site that is named by the group's number."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from pyhookext.monitor.batches import ParameterBatches
from pyhookext.monitor.parameters import Parameter
from pyhookext.monitor.recorder import Recorder
from pyhookext.record.record import LEARNING_RATE


def learning_rates(optimizer: torch.optim.Optimizer) -> list[Any]:
    """A number or a tensor for each group, or None where the optimizer chooses the rate itself."""
    return [group.get("lr") for group in optimizer.param_groups]


class LearningRates:
    """A number stays on the host, and a tensor on its device."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._batches = recorder, ParameterBatches(recorder, LEARNING_RATE)
        self._groups: list[Parameter] = []

    def record(self, optimizer: torch.optim.Optimizer) -> None:
        if self._recorder.paused or self._recorder.suspended:
            return
        rates = learning_rates(optimizer)
        if len(rates) != len(self._groups):
            self._groups = [Parameter(str(number), number) for number in range(len(rates))]
        self._batches.add(self._groups, list(map(_as_tensor, rates)), excused=True)


def _as_tensor(rate: Any) -> Tensor | None:
    if isinstance(rate, float | Real):
        return torch.scalar_tensor(float(rate), dtype=torch.float64, device="cpu")
    return rate if isinstance(rate, Tensor) else None
