"""A place where an attachment listens, in a form that a compiled graph can refer to."""

import itertools
import weakref
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from pyhookext import torch_internals
from pyhookext.hooks.sink import CallArguments
from pyhookext.hooks.sites import Site
from pyhookext.hooks.tensors import Suffixed

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


class Listener(Protocol):
    # Whether it wants any gradient, and whether its values must stay in the autograd graph.
    wants_gradients: bool
    keeps_graph: bool
    # Whether it tells passes and calls apart.
    routed: bool
    suspended: bool

    def cross(self, name: str, side: str, in_graph: bool) -> None: ...

    def observe(
        self,
        name: str,
        side: str,
        tensors: Suffixed,
        arguments: Arguments | None,
        call_id: int | None = None,
    ) -> None: ...

    def observe_output(self, site: Site, tensor: Tensor, arguments: Arguments) -> None: ...

    def observe_arguments(self, name: str, given: CallArguments) -> None: ...

    def observe_compiled_gradient(
        self, name: str, side: str, suffix: str, gradient: Tensor, call_id: int
    ) -> None: ...

    def skip(self, name: str, transform: str) -> None: ...


_serials = itertools.count()
_probes: "weakref.WeakValueDictionary[int, Probe]" = weakref.WeakValueDictionary()


class Probe:
    """A copy of it is inert, so a copied model never writes into the original's store."""

    side = "tap"

    def __init__(self, name: str, listener: Listener | None = None) -> None:
        self.name, self.listener = name, listener
        self.site = name, self.side
        serial = next(_serials)
        _probes[serial] = self
        # A graph takes a tensor as an input. A name or a number would be compiled in, per layer.
        with torch.inference_mode(False), torch_internals.without_dispatch_modes():
            self.token = torch.tensor([serial], device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,)

    def from_graph(
        self, label: str, tensors: Suffixed, arguments: Arguments | None, call_id: int | None
    ) -> None:
        if self.listener:
            self.listener.observe(self.name + label, self.side, tensors, arguments, call_id)


def probe_of(token: Tensor) -> Probe | None:
    return _probes.get(int(token))
