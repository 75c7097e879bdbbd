"""Gradients that are not cleared between two steps.

A gradient that is the same tensor as a step ago may have been zeroed in place. So such a one is
looked at whenever a backward pass is about to add to it, and is stale if it never held only zeros.
"""

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pyhookext import torch_internals
from pyhookext.monitor.audit.conclusions import Conclusions
from pyhookext.monitor.transfers import Transfers
from pyhookext.record.audit import Evidence
from pyhookext.torch_internals.compiler import never_compile_alone

_KIND = "stale_gradients"
# One from each of this many stretches of the optimizer's parameters stands for its neighbours.
_SENTINELS = 3


@dataclass(eq=False)
class _Probe:
    since: int
    gradient: Tensor
    # For each backward pass, whether it found anything there.
    held: list[Tensor] = field(default_factory=list)
    # `torch.autograd.grad` calls a tensor's hooks, and adds nothing.
    accumulated: bool = False

    def before(self, _: Tensor) -> None:
        with torch_internals.without_dispatch_modes():
            self.held.append(self.gradient.detach().any())

    def after(self, _: Tensor) -> None:
        self.accumulated = True


never_compile_alone(_Probe.before)
never_compile_alone(_Probe.after)


class StaleGradients:
    def __init__(self, conclusions: Conclusions, transfers: Transfers) -> None:
        self._conclusions, self._transfers = conclusions, transfers
        # By the place among the optimizer's parameters: the gradient's `id` and version.
        self._sentinels: dict[int, tuple[int, int]] = {}
        self._probes: dict[int, _Probe] = {}
        self._handles: list[RemovableHandle] = []

    def follow(self, gradients: list[Tensor | None]) -> None:
        """Each sentinel gets one probe until the next call."""
        if self._conclusions.standing(_KIND):
            return
        sizes = [
            (each.numel(), place)
            for place, each in enumerate(gradients)
            if each is not None and type(each) is Tensor and each.layout is torch.strided
        ]
        length = max(1, -(-len(sizes) // _SENTINELS))
        places = (min(sizes[start : start + length])[1] for start in range(0, len(sizes), length))
        self._sentinels = {place: self._sentinels.get(place, (0, 0)) for place in places}

    def check(
        self,
        step: int,
        weights: list[Tensor],
        gradients: list[Tensor | None],
        names: dict[int, list[str]],
    ) -> None:
        if self._probes:
            self._read_probes(weights, gradients, names)
        for place, (identity, version) in list(self._sentinels.items()):
            if place >= len(gradients) or (gradient := gradients[place]) is None:
                continue
            self._sentinels[place] = now = id(gradient), torch_internals.version(gradient)
            weight = weights[place]
            if now[0] == identity and now[1] > version and _takes_hooks(weight):
                del self._sentinels[place]
                self._probes[place] = probe = _Probe(step, gradient)
                self._handles += [
                    weight.register_hook(probe.before),  # type: ignore[no-untyped-call]
                    weight.register_post_accumulate_grad_hook(probe.after),  # type: ignore[no-untyped-call]
                ]

    def unhook(self) -> None:
        self._probes = {}
        while self._handles:
            self._handles.pop().remove()

    def _read_probes(
        self, weights: list[Tensor], gradients: list[Tensor | None], names: dict[int, list[str]]
    ) -> None:
        kept = [
            (names[id(weights[place])][0], probe)
            for place, probe in self._probes.items()
            if place < len(gradients)
            and gradients[place] is probe.gradient
            and id(weights[place]) in names
            and probe.held
            and probe.accumulated
        ]
        self.unhook()
        if kept:
            found = {name: Evidence(probe.since) for name, probe in kept}
            verdicts = [torch.stack(probe.held).all() for _, probe in kept]
            self._transfers.send(verdicts, functools.partial(_conclude, self._conclusions, found))


def _conclude(conclusions: Conclusions, found: dict[str, Evidence], stale: list[Tensor]) -> None:
    conclusions.add(_KIND, {x: found[x] for x, each in zip(found, stale, strict=True) if each})


def _takes_hooks(weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and weight.requires_grad and weight.is_leaf
