"""Gradients that are not cleared between two steps.

A gradient that is the same tensor as a step ago may have been zeroed in place. So such a one is
looked at whenever a backward pass is about to add to it, and is stale if it never held only zeros.
"""

import functools
import weakref

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from pyhookext import torch_internals
from pyhookext.monitor.audit.conclusions import Conclusions
from pyhookext.monitor.transfers import Transfers
from pyhookext.record.audit import Evidence
from pyhookext.torch_internals.compiler import never_compile_alone

_KIND = "stale_gradients"
# One from each of this many stretches of the optimizer's parameters stands for its neighbours.
_SENTINELS = 3


class _Probe:
    """Watches one parameter's gradient from one step to the next."""

    def __init__(self, name: str, weight: Tensor, since: int, peers: list["_Probe"]) -> None:
        self.name, self.since, self._peers = name, since, peers
        self._weight, self._gradient = weakref.ref(weight), weakref.ref(weight.grad)
        # For each backward pass, whether it found anything there.
        self._held: list[Tensor] = []
        # `torch.autograd.grad` calls a tensor's hooks, and adds nothing.
        self._additions = 0
        self._cleared = self._hears_before = False
        self._handles: list[RemovableHandle] = [
            weight.register_hook(self._before),
            weight.register_post_accumulate_grad_hook(self._after),
        ]

    def finish(self) -> Tensor | None:
        """Whether it was stale, on its device. None if the host knows that it was not."""
        for each in self._handles:
            each.remove()
        if self._additions and self._held and not self._cleared and self._kept() is not None:
            return torch.stack(self._held).all()
        return None

    def _kept(self) -> Tensor | None:
        weight, gradient = self._weight(), self._gradient()
        return gradient if weight is not None and weight.grad is gradient else None

    def _before(self, _: Tensor) -> None:
        self._hears_before = True
        self._look()

    def _look(self) -> None:
        # DDP may hand back the same tensor after it was set to None.
        if (gradient := self._kept()) is None:
            self._cleared = True
            return
        with torch_internals.without_dispatch_modes(), torch.no_grad():
            self._held.append(torch_internals.local_tensor(gradient).any())

    def _after(self, _: Tensor) -> None:
        self._additions += 1
        # FSDP2 calls only this hook, so there one parameter's turn serves those still to come.
        if not self._hears_before:
            for each in (each for each in self._peers if not each._additions):
                each._look()


never_compile_alone(_Probe._before)
never_compile_alone(_Probe._after)


class StaleGradients:
    def __init__(self, conclusions: Conclusions, transfers: Transfers) -> None:
        self._conclusions, self._transfers = conclusions, transfers
        # By the place among the optimizer's parameters: the gradient of a step ago.
        self._sentinels: dict[int, weakref.ref[Tensor] | None] = {}
        self._probes: list[_Probe] = []

    def follow(self, gradients: list[Tensor | None]) -> None:
        """Each sentinel gets one probe until the next call."""
        if self._conclusions.standing(_KIND):
            return
        sizes = [
            (each.numel(), place)
            for place, each in enumerate(gradients)
            if each is not None and each.layout is torch.strided and each.numel()
        ]
        length = max(1, -(-len(sizes) // _SENTINELS))
        places = (min(sizes[start : start + length])[1] for start in range(0, len(sizes), length))
        self._sentinels = {place: self._sentinels.get(place) for place in places}

    def check(
        self,
        step: int,
        weights: list[Tensor],
        gradients: list[Tensor | None],
        names: dict[int, list[str]],
    ) -> None:
        if self._probes:
            self._read_probes()
        for place, earlier in list(self._sentinels.items()):
            if place >= len(gradients) or (gradient := gradients[place]) is None:
                continue
            self._sentinels[place], weight = weakref.ref(gradient), weights[place]
            if earlier and earlier() is gradient and weight.requires_grad and id(weight) in names:
                del self._sentinels[place]
                self._probes.append(_Probe(names[id(weight)][0], weight, step, self._probes))

    def unhook(self) -> None:
        while self._probes:
            self._probes.pop().finish()

    def _read_probes(self) -> None:
        probes, self._probes = self._probes, []
        verdicts = {x: verdict for x in probes if (verdict := x.finish()) is not None}
        if verdicts:
            self._transfers.send([*verdicts.values()], functools.partial(self._judge, [*verdicts]))

    def _judge(self, probes: list[_Probe], verdicts: list[Tensor]) -> None:
        stale = [probe for probe, verdict in zip(probes, verdicts, strict=True) if verdict]
        if stale and not self._conclusions.standing(_KIND):
            self._conclusions.add(_KIND, {stale[0].name: Evidence(stale[0].since)})
