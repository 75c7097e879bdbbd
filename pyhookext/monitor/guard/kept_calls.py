"""Keeps what a replay needs of each of a step's calls of the model."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.layer_kinds import is_never_called
from pyhookext.hooks.passes import Call, Pass
from pyhookext.hooks.selection import is_scripted
from pyhookext.hooks.sink import CallArguments, Sink
from pyhookext.hooks.sites import Site
from pyhookext.incidents.model_call import ModelCall, random_state, size_of
from pyhookext.incidents.values import real_values
from pyhookext.kernels.streams import is_capturing
from pyhookext.monitor.recorder import Recorder
from pyhookext.statistics.stats import stats
from pyhookext.torch_internals import children, tracing
from pyhookext.wrappers import join, unwrap

# For all but the latest call: the inputs of those that no gradient has reached, as in a validation
# that leaves gradients on, and the output gradients of the others.
_SPARE_BYTES, _MOST_CALLS = 2**29, 1024
# The gradient of logits that come with their loss is not kept, as a replay makes it from the loss.
_LARGE_BYTES = 2**20

# The module's name, the pass, the call's number within that, and DataParallel's shard.
_Key = tuple[str, Pass, int, int]


class KeptCalls:
    """Where a trainer calls the model's parts and not the model, it keeps the calls of those."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self._sink, inner = _CallSink(recorder), unwrap(model)
        self._attachment: Attachment | None = None
        self._attach(inner, hasattr(inner, "training_step") or is_never_called(inner))

    def take(self, model: nn.Module | None) -> list[ModelCall]:
        """The calls that count for the step that is ending, in their order."""
        calls = self._sink.take()
        if not (calls or self._with_parts or self._sink.paused) and model is not None:
            self._attach(unwrap(model), with_parts=True)
        return calls

    def forget(self) -> None:
        self._sink.take()

    def close(self) -> None:
        self.forget()
        if self._attachment:
            self._attachment.close()

    def _attach(self, model: nn.Module, with_parts: bool) -> None:
        self.close()
        names = ["", *(_parts(model, "") if with_parts else ())]
        ats = ("grad_output", "output") if with_parts else ("grad_output",)
        self._attachment = Attachment(model, names, ats, self._sink)
        self._attachment.sites.quiet, self._with_parts = True, with_parts


def _parts(module: nn.Module, name: str) -> Iterator[str]:
    """The children that have weights, through containers."""
    for key, wrapped in children(module).items():
        if is_never_called(child := unwrap(wrapped)):
            yield from _parts(child, join(name, key))
        elif not is_scripted(child) and next(child.parameters(), None) is not None:
            yield join(name, key)


class _CallSink(Sink):
    wants_arguments = True

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls: dict[_Key, ModelCall] = {}
        self._added_bytes = 0
        self._latest_without_gradients: Any = None

    @property
    def paused(self) -> bool:  # type: ignore[override]
        return self._recorder.suspended

    def record_arguments(self, name: str, given: CallArguments, call: Call) -> None:
        if name and ("", call.during, 0, call.shard) in self._calls:
            return
        device = next((x.device for x in given.tensors if not x.is_cpu), torch.device("cpu"))
        if device.type == "meta" or is_capturing(device):
            return
        kept = ModelCall(name, random_state(device), given.with_gradients, autocast=given.autocast)
        if given.arguments:
            # A container of the user's own may refuse to be copied. That costs only the replay.
            with contextlib.suppress(Exception):
                kept.keep(*given.arguments)
        if not given.in_graph:
            kept.caller = tracing.caller({})
        if not given.with_gradients:
            self._drop_other_passes_without_gradients(call.during)
        self._calls[name, call.during, call.number, call.shard] = kept
        self._added_bytes += size_of(given.tensors)
        if self._added_bytes > _SPARE_BYTES // 4 or len(self._calls) > _MOST_CALLS:
            self._trim()

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        name = self.sites.layer_of(site[0])
        kept = self._calls.get((name, call.during, call.number, call.shard))
        if kept and site[1] == "output":
            if name and (values := real_values(tensor)) is not None:
                kept.outputs.append(stats(values, histogram=False))
        elif kept:
            gradients, size = kept.output_gradients, size_of([tensor])
            kept.backpropagated = True
            if size < _LARGE_BYTES or all(each[0].dim() for each in gradients.values()):
                gradients.setdefault(site[0].removeprefix(name), []).append(tensor.detach())
                self._added_bytes += size

    def take(self) -> list[ModelCall]:
        calls, self._calls, self._added_bytes = self._calls, {}, 0
        # A frozen part gets no gradient, but belongs to its pass.
        reached = {key[1] for key, each in calls.items() if each.backpropagated}
        numbers: dict[Hashable, int] = {}
        for (_, during, *_), each in calls.items():
            if during in reached or not reached:
                each.pass_number = numbers.setdefault(during, len(numbers))
        for (*_, shard), each in calls.items():
            each.shard = shard
        counted = [each for key, each in calls.items() if key[1] in numbers]
        return sorted(counted, key=lambda each: (each.pass_number, each.shard))

    def _drop_other_passes_without_gradients(self, during: Pass) -> None:
        earlier, self._latest_without_gradients = self._latest_without_gradients, during
        own = [(key, x) for key, x in list(self._calls.items()) if key[1] == earlier != during]
        for key, _ in own if not any(x.with_gradients for _, x in own) else ():
            self._calls.pop(key, None)

    def _trim(self) -> None:
        room, self._added_bytes = _SPARE_BYTES, 0
        for age, (key, each) in enumerate(reversed(list(self._calls.items()))):
            large = {x: y for x, y in each.output_gradients.items() if size_of(y) >= _LARGE_BYTES}
            spare = [x for y in large.values() for x in y] if each.backpropagated else each.tensors
            room -= size_of(spare) if age else 0
            if age >= _MOST_CALLS * 3 // 4 or (room < 0 and not each.backpropagated):
                self._calls.pop(key, None)
            for suffix in large if room < 0 else ():
                each.output_gradients.pop(suffix, None)
