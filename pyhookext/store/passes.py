"""Runs the model on one batch, to its end or as far as the last chosen layer."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.checkpoints.ranks import whole
from pyhookext.devices.moving import move
from pyhookext.errors import InvalidValueError, notify
from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.passes import Call, Split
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


class _Copier(Sink):
    """Copies the tensors of a pass, and ends it once those in `awaited` are there."""

    def __init__(self) -> None:
        self.awaited: list[Stream] = []
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copier, ()

    def reset(self) -> None:
        # Each replica of a DataParallel has an entry of its own.
        self.copies: dict[int, dict[Stream, Tensor]] = {}
        self.stopped: set[int] = set()
        self.split: Split | None = None
        self.start = self.last_call = time.perf_counter()

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        copies = self.copies.setdefault(call.shard, {})
        copies[Stream(*site, call.number)] = tensor.detach().clone()
        self.split, self.last_call = call.split or self.split, time.perf_counter()
        if self.awaited and all(each in copies for each in reversed(self.awaited)):
            self.stopped.add(call.shard)
            raise _StopReplica if call.split else _Stop

    def gathered(self) -> dict[Stream, Tensor]:
        """In the model's order, with the replicas' parts joined."""
        replicas = [self.copies[shard] for shard in sorted(self.copies)]
        streams = sorted({stream for each in replicas for stream in each})
        order = {site: n for n, site in enumerate(self.sites.ordered_sites(x[:2] for x in streams))}
        found = {}
        for stream in sorted(streams, key=lambda each: order[each[:2]]):
            first, *others = (each[stream] for each in replicas if stream in each)
            found[stream] = first
            # Parts that cannot be joined do not go by sample, and the first alone will not fit.
            with contextlib.suppress(RuntimeError, IndexError):
                if others and self.split:
                    parts = [first, *(each.to(first.device) for each in others)]
                    found[stream] = torch.cat(parts, self.split.dim)
        return found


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
        self.is_sharded = any(map(is_dtensor, model.parameters()))
        self.is_sharded |= any(map(is_fsdp1, model.modules()))
        self._stop_early = False if self.is_sharded else stop_early
        self._copier, self._passes, self._trials = _Copier(), 0, 0

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        names = list(self._chosen)
        hooks = Attachment(self._model, names, self._ats, self._copier)
        with contextlib.closing(hooks), _evaluating(self._model):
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
        found = self._copier.gathered()
        if self._passes == 1 and self._stop_early:
            self._copier.awaited = [*(Stream(*site, 0) for site in self.sites.wanted()), *found]
        # The first pass also warms up, so its times say little.
        elif self._passes == 2 and self._stop_early is None:
            self._suggest_stopping()
        elif self._stop_early and not self._copier.awaited:
            self._stop_early = False
            notify("collect runs whole forward passes: the model does not let them be stopped.")
        return found

    def try_out(self, inputs: Inputs) -> dict[Stream, Tensor] | None:
        """A pass that draws no random numbers from the others, or None if the model refuses it."""
        self._trials += 1
        if self.is_sharded and (self._passes, self._trials) != (1, 1):
            return None
        devices = [self.device] if self.device and self.device.type == "cuda" else []
        with contextlib.suppress(Exception), torch.random.fork_rng(devices), without_compiling():
            self._forward(inputs)
            return self._copier.gathered()
        return None

    @torch.no_grad()
    def _forward(self, inputs: Inputs) -> None:
        args, kwargs = inputs if self.device is None else move(inputs, self.device)
        copier = self._copier
        copier.reset()
        try:
            self._model(*args, **kwargs)
        except (_Stop, _StopReplica):
            if len(copier.stopped) == (copier.split.shards if copier.split else 1):
                return
        except Exception:
            if not copier.stopped:
                raise
        # A stop was caught on its way, or may hide the error of another replica.
        if copier.stopped:
            copier.awaited = []
            self._forward(inputs)

    def _suggest_stopping(self) -> None:
        named, now = dict(named_layers(self._model)), time.perf_counter()
        share = (now - self._copier.last_call) / (now - self._copier.start)
        last = dict([next(reversed(named.items()))])
        ending_last = {*last.values(), *ancestors(named, last).values()}
        if "output" not in self._ats or ending_last.isdisjoint(self._chosen.values()):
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
