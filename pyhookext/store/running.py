"""Runs the model on one batch, as far as the last wanted layer."""

import contextlib
import itertools
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.buffers.capture import capture
from pyhookext.devices.moving import move
from pyhookext.errors import InvalidValueError, Notice
from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.passes import Call
from pyhookext.hooks.selection import Named
from pyhookext.hooks.sink import Sink
from pyhookext.hooks.sites import Site
from pyhookext.store.call_limits import call_limit
from pyhookext.store.feed import Batch
from pyhookext.store.manifest import Stream
from pyhookext.torch_internals import children
from pyhookext.torch_internals.serialization import is_dtensor, is_fsdp1
from pyhookext.wrappers import named_layers, wrapped_attribute


class _Stop(BaseException):
    """Passes through a model's `except Exception`."""


class _StopReplica(Exception):
    """DataParallel brings only an `Exception` back from its threads."""


class _Brake(Sink):
    """Counts the calls of a pass, and ends it once every site has had all that it can get."""

    def __init__(self) -> None:
        self.limits: dict[Site, int] | None = None
        self._lock = threading.Lock()
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Brake, ()

    def reset(self) -> None:
        self.calls: dict[int, Counter[Site]] = {}
        # The replicas that were stopped, of how many.
        self.stopped, self.shards = 0, 1

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        with self._lock:
            calls = self.calls.setdefault(call.shard, Counter())
            calls[site] += 1
            limits = self.limits
            if not limits or calls[site] != limits.get(site):
                return
            if any(calls[each] < limit for each, limit in reversed(limits.items())):
                return
            self.stopped, self.shards = self.stopped + 1, call.split.shards if call.split else 1
        raise _StopReplica if call.split else _Stop


class Runner:
    def __init__(
        self, model: nn.Module, chosen: Named, ats: tuple[str, ...], stop_early: bool | None
    ) -> None:
        self._model, self._chosen, self._ats = _without_ddp(model), chosen, ats
        self._named = dict(named_layers(model))
        tensors = itertools.chain(model.parameters(), model.buffers())
        self.device = next((each.device for each in tensors if not each.is_meta), None)
        # Its passes are collective, so every rank must make each of them, and to the end.
        self.is_sharded = any(map(is_dtensor, model.parameters())) or any(
            map(is_fsdp1, model.modules())
        )
        self._stop_early = False if self.is_sharded else stop_early
        self._brake, self._first = _Brake(), True

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            names = list(self._chosen)
            self._acts = stack.enter_context(
                capture(self._model, names, at=self._ats, max_bytes=2**62)
            )
            # Its hooks come second, so that a layer's tensors are all kept before it stops a pass.
            attachment = Attachment(self._model, names, self._ats, self._brake)
            stack.callback(attachment.close)
            self.sites = attachment.sites
            if not self.sites.wanted():
                reason = self.sites.reason((names[0], self._ats[0]), [], "yet")
                raise InvalidValueError(f"Cannot collect {names[0]!r}: {reason}")
            stack.enter_context(_evaluating(self._model))
            yield

    def run(self, batch: Batch) -> dict[Stream, Tensor]:
        """Copies of the tensors at the chosen sites."""
        inputs = batch.args, batch.kwargs
        args, kwargs = inputs if self.device is None else move(inputs, self.device)
        with torch.no_grad():
            if not self._pass(args, kwargs):
                self._brake.limits = None
                self._pass(args, kwargs)
                _announce("the model does not let them be stopped.")
        if self._first:
            self._first = False
            self._brake.limits = None if self._stop_early is False else self._limits()
        return {
            Stream(name, at, call): tensor
            for at in self._ats
            for name in self._acts.at(at)
            for call, tensor in enumerate(self._acts.at(at).calls(name))
            if tensor is not None
        }

    def _pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """False if a stop was caught on its way, or may hide the error of another replica."""
        brake = self._brake
        brake.reset()
        try:
            self._model(*args, **kwargs)
        except (_Stop, _StopReplica):
            return brake.stopped == brake.shards
        except Exception:
            if not brake.stopped:
                raise
        return not brake.stopped

    def _limits(self) -> dict[Site, int] | None:
        """After the first pass, which is whole, and which the limits must agree with."""
        seen: Counter[Site] = Counter()
        for calls in self._brake.calls.values():
            seen |= calls
        if self._stop_early:
            return {site: seen[site] or 1 for site in self.sites.wanted()}
        limits = {}
        for site in self.sites.wanted():
            limit = call_limit(self._named, site[0])
            if limit is None or limit < seen[site]:
                if next(reversed(self._named)) not in self._chosen:
                    _announce(
                        f"the model's code does not show how often a pass may call {site[0]!r}. "
                        "Pass stop_early=True if no batch calls a chosen layer more often than "
                        "the first batch does, or stop_early=False to silence this."
                    )
                return None
            limits[site] = limit or 1
        return limits


def _announce(reason: str) -> None:
    warnings.warn(f"collect runs whole forward passes, because {reason}", Notice, stacklevel=2)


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
