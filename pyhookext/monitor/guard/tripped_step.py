"""What is at hand when the guard trips."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from pyhookext.errors import UnsupportedError
from pyhookext.incidents import samples
from pyhookext.incidents.model_call import ModelCall
from pyhookext.incidents.values import is_nonfinite, real_values
from pyhookext.monitor.guard.checks import Outcome
from pyhookext.monitor.parameters import Parameters
from pyhookext.record.incident import Incident

# With the call of the model that it happened in.
Cause = tuple[Incident, ModelCall | None]


@dataclass
class TrippedStep:
    number: int
    outcome: Outcome
    model: nn.Module
    parameters: Parameters
    # None without `explain=True`.
    calls: list[ModelCall] | None
    optimizer: torch.optim.Optimizer | None
    # The latest step whose update was applied, if that step was sound.
    last_update: int | None
    read_around_updates: set[str]

    @cached_property
    def layout(self) -> samples.BatchLayout:
        return samples.BatchLayout(self.model)

    def calls_to_replay(self) -> list[ModelCall]:
        if not self.calls:
            raise UnsupportedError(
                "the model was not called in this step. Call model(x), not model.forward(x)"
            )
        return self.calls

    def per_sample(
        self, tensors: list[Tensor], call: ModelCall, function: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """`function` of the rows of each tensor that the model took or returned as a batch."""
        readable = (x for each in tensors if (x := real_values(each)) is not None)
        batches = (x for x in readable if self.layout.dim(x, call, outer=True) is not None)
        return [function(samples.by_sample(each, 0)).cpu() for each in batches]

    def nonfinite_samples(self, call: ModelCall) -> tuple[int, ...]:
        def is_spoilt(rows: Tensor) -> Tensor:
            return (is_nonfinite(rows) & (rows != -torch.inf)).any(1)

        found = self.per_sample(call.tensors, call, is_spoilt)
        return samples.places(torch.stack(found).any(0).tolist()) if found else ()

    def placed_in_the_step(self, incident: Incident, call: ModelCall | None) -> Incident:
        """With the micro-batch, and with samples counted through DataParallel's whole batch."""
        if call is None or not self.calls:
            return incident
        place = call.pass_number, call.name
        sizes = {
            x.shard: self.layout.size(x) for x in self.calls if (x.pass_number, x.name) == place
        }
        first = sum(size or 0 for shard, size in sizes.items() if shard < call.shard)
        return replace(
            incident,
            samples=tuple(first + each for each in incident.samples),
            batch_size=sum(filter(None, sizes.values())) or None,
            micro_batch=call.pass_number if self.calls[-1].pass_number else None,
        )
