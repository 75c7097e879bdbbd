"""Runs the model on one batch, to its end or as far as the last chosen layer."""

import contextlib
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.buffers.capture import capture
from pyhookext.checkpoints.ranks import whole
from pyhookext.devices.moving import move
from pyhookext.errors import InvalidValueError, notify
from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.passes import Call
from pyhookext.hooks.selection import Named, ancestors
from pyhookext.hooks.sink import Sink
from pyhookext.hooks.sites import Site
from pyhookext.statistics.values import dense_whole
from pyhookext.store.batches import Inputs
from pyhookext.store.manifest import Stream
from pyhookext.torch_internals import children
from pyhookext.torch_internals.compiler import without_compiling
from pyhookext.torch_internals.serialization import is_dtensor, is_fsdp1
from pyhookext.wrappers import named_layers, wrapped_attribute


class _Stop(BaseException):
    """Passes through a model's `except Exception`."""


class _StopReplica(Exception):
    """DataParallel brings only an `Exception` back from its threads."""


class _CallCounter(Sink):
    """Counts the calls of a pass, and ends it once every site has had as many as `limits` says."""

    def __init__(self) -> None:
        self.limits: Counter[Site] = Counter()
        self._lock = threading.Lock()
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _CallCounter, ()

    def reset(self) -> None:
        self.calls: dict[int, Counter[Site]] = {}
        self.stopped, self.replicas = 0, 1
        self.start = self.last_call = time.perf_counter()

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        with self._lock:
            calls = self.calls.setdefault(call.shard, Counter())
            calls[site] += 1
            self.last_call = time.perf_counter()
            if calls[site] != self.limits[site] or any(
                calls[each] < limit for each, limit in reversed(self.limits.items())
            ):
                return
            self.stopped, self.replicas = self.stopped + 1, call.split.shards if call.split else 1
        raise _StopReplica if call.split else _Stop


class Runner:
    def __init__(
        self, model: nn.Module, chosen: Named, ats: tuple[str, ...], stop_early: bool | None
    ) -> None:
        self._model, self._chosen, self._ats = _without_ddp(model), chosen, ats
        tensors = itertools.chain(model.parameters(), model.buffers())
        self.device = next((each.device for each in tensors if not each.is_meta), None)
        kind = "cpu" if self.device is None else self.device.type
        is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        self.autocast = torch.get_autocast_dtype(kind) if is_on else None
        self._dtypes = {self.autocast or torch.float32, *(x.dtype for x in model.parameters())}
        # Its passes are collective, so every rank must make the same ones, and to the end.
        self.is_sharded = any(map(is_dtensor, model.parameters())) or any(
            map(is_fsdp1, model.modules())
        )
        self._stop_early = False if self.is_sharded else stop_early
        self._counter, self._passes, self._trials = _CallCounter(), 0, 0

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        names = list(self._chosen)
        with (
            capture(self._model, names, at=self._ats, max_bytes=2**62) as self._acts,
            # Its hooks come second, so that a layer's tensors are all kept before it stops a pass.
            contextlib.closing(Attachment(self._model, names, self._ats, self._counter)) as hooks,
            _evaluating(self._model),
        ):
            self.sites = hooks.sites
            if not self.sites.wanted():
                reason = self.sites.reason((names[0], self._ats[0]), [], "yet")
                raise InvalidValueError(f"Cannot collect {names[0]!r}: {reason}")
            yield

    def epsilon(self, result: Tensor) -> float:
        """Of the coarsest type in which `result` may have been computed."""
        floats = (x for x in (*self._dtypes, result.dtype) if x.is_floating_point)
        # Weights of 8 bits are widened before they are used.
        return max(torch.finfo(each).eps for each in floats if each.itemsize > 1)

    def run(self, inputs: Inputs) -> dict[Stream, Tensor]:
        """Copies of the tensors at the chosen sites."""
        self._forward(inputs)
        self._passes += 1
        if self._passes == 1 and self._stop_early:
            self._counter.limits = Counter(self.sites.wanted())
            for calls in self._counter.calls.values():
                self._counter.limits |= Counter({x: calls[x] for x in self.sites.wanted()})
        # The first pass also warms up, so its times say little.
        elif self._passes == 2 and self._stop_early is None:
            self._suggest_stopping()
        elif self._stop_early and not self._counter.limits:
            self._stop_early = False
            notify("collect runs whole forward passes: the model does not let them be stopped.")
        return self._captured()

    def try_out(self, inputs: Inputs) -> dict[Stream, Tensor] | None:
        """A pass that draws no random numbers from the others, or None if the model refuses it."""
        self._trials += 1
        if self.is_sharded and (self._passes, self._trials) != (1, 1):
            return None
        devices = [self.device] if self.device and self.device.type == "cuda" else []
        with contextlib.suppress(Exception), torch.random.fork_rng(devices), without_compiling():
            self._forward(inputs)
            return self._captured()
        return None

    def _captured(self) -> dict[Stream, Tensor]:
        return {
            Stream(name, at, call): tensor
            for at in self._ats
            for name in self._acts.at(at)
            for call, tensor in enumerate(self._acts.at(at).calls(name))
            if tensor is not None
        }

    @torch.no_grad()
    def _forward(self, inputs: Inputs) -> None:
        args, kwargs = inputs if self.device is None else move(inputs, self.device)
        counter = self._counter
        counter.reset()
        try:
            self._model(*args, **kwargs)
        except (_Stop, _StopReplica):
            if counter.stopped == counter.replicas:
                return
        except Exception:
            if not counter.stopped:
                raise
        # A stop was caught on its way, or may hide the error of another replica.
        if counter.stopped:
            counter.limits = Counter()
            self._forward(inputs)

    def _suggest_stopping(self) -> None:
        named, now, counter = dict(named_layers(self._model)), time.perf_counter(), self._counter
        last = dict([next(reversed(named.items()))])
        ends_with_model = {*self._chosen.values()} & {*(last | ancestors(named, last)).values()}
        if not (ends_with_model and "output" in self._ats):
            share = (now - counter.last_call) / (now - counter.start)
            notify(
                "collect runs whole forward passes. stop_early=True would end each after the last "
                f"chosen layer, and save about {share:.0%} of its time. That is safe if no batch "
                "calls a chosen layer more often than the first. stop_early=False silences this."
            )


def as_dense(tensor: Tensor, length: int) -> Tensor:
    """Pads a nested one, as nn.TransformerEncoder makes in eval mode, to `length` tokens."""
    if tensor.is_nested:
        tensor = torch.nested.to_padded_tensor(tensor, 0.0)
        if tensor.dim() > 1 and (missing := length - tensor.size(1)) > 0:
            tensor = nn.functional.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, missing))
    return dense_whole(whole(tensor))


def relative_error(found: Tensor, expected: Tensor, slack: float = 0.0) -> float:
    """Between two passes' tensors. Each value may be off by the share `slack` at no cost."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = found.cpu().double(), expected.cpu().double()
    same = (found == expected) | (found.isnan() & expected.isnan())
    size = expected.nan_to_num(0, 0, 0).abs()
    error = ((found - expected).abs() - slack * size).clamp_min(0).masked_fill(same, 0).norm()
    return float((error / size.norm()).nan_to_num(math.inf, math.inf)) if error else 0.0


def _without_ddp(model: nn.Module) -> nn.Module:
    """DDP broadcasts buffers in its passes, which hangs if the ranks make different numbers."""
    inner = model
    while attribute := wrapped_attribute(inner):
        is_ddp = isinstance(inner, nn.parallel.DistributedDataParallel)
        inner = children(inner)[attribute]
        model = inner if is_ddp else model
    return model


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        # Through `train`, which some layers override, and from the outside in.
        for module, training in modes:
            if module.training != training:
                module.train(training)
        for module, training in modes:
            module.training = training
