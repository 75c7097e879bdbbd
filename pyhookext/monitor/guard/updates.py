"""Tells weights that the optimizer spoilt from weights that something else did."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from pyhookext.incidents import hints
from pyhookext.incidents.values import count_nonfinite
from pyhookext.monitor.batches import ParameterBatches
from pyhookext.monitor.parameters import Parameter, Parameters, has_values
from pyhookext.monitor.recorder import Recorder
from pyhookext.record.nonfinite import Onset

ATS = _BEFORE, _AFTER = "param", "param_update"
# Reading all would triple the guard's cost, and a fault of the optimizer seldom spares the biases.
_MOST_ELEMENTS = 2**19


class UpdateChecks:
    """Reads the smallest parameters before and after each update."""

    def __init__(self, recorder: Recorder, parameters: Parameters) -> None:
        self._parameters = parameters
        self._batches = {at: ParameterBatches(recorder, at, checking=True) for at in ATS}
        self._all: list[Parameter] | None = None
        self._places: list[int] = []
        self.listing: list[Parameter] = []
        self._values: list[Tensor] = []
        self._spoilt_before: set[str] = set()
        self._is_new = False

    def before_update(self) -> None:
        found = self._parameters.find()
        values = found.values()
        if found.listing is not self._all:
            sizes = sorted((x.numel(), n) for n, x in enumerate(values) if has_values(x))
            totals = itertools.accumulate(size for size, _ in sizes)
            pairs = zip(sizes, totals, strict=True)
            self._places = sorted(n for (_, n), total in pairs if total <= _MOST_ELEMENTS)
            self._all, self.listing = found.listing, [found.listing[n] for n in self._places]
        self._values, self._is_new = [values[n] for n in self._places], True
        self._batches[_BEFORE].add(self.listing, self._values)

    def after_update(self, applied: bool) -> None:
        """The next step's sync reads it."""
        values, self._values = self._values, []
        if applied and values:
            self._batches[_AFTER].add(self.listing, values)

    def spoilt(self, onsets: list[Onset]) -> list[str]:
        before, after = ([x.site[0] for x in onsets if x.site[1] == at] for at in ATS)
        spoilt = [name for name in after if name not in self._spoilt_before]
        if self._is_new:
            self._spoilt_before, self._is_new = set(before), False
        return spoilt


def optimizer_fault(optimizer: torch.optim.Optimizer, parameter: Tensor) -> str:
    """What about the optimizer makes this parameter non-finite, if anything is to be seen."""
    groups = (x for x in optimizer.param_groups if any(p is parameter for p in x["params"]))
    group: dict[str, Any] = next(groups, {})
    if not math.isfinite(rate := float(group.get("lr") or 0)):
        return f"The learning rate is {rate}. Look at its schedule."
    eps = group.get("eps")
    if isinstance(eps, int | float) and not torch.tensor(eps, dtype=parameter.dtype, device="cpu"):
        return hints.EPS_UNDERFLOW if eps else hints.NO_EPS
    for key, value in optimizer.state.get(parameter, {}).items():
        if counts := count_nonfinite(value):
            return f"The optimizer's {key!r} for it holds {counts}. {hints.OPTIMIZER_STATE}"
    return ""
