"""The other end of an attachment."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext.errors import InvalidTypeError
from pyhookext.hooks.passes import Call, Pass
from pyhookext.hooks.sites import Site, Sites


class UnobservableError(InvalidTypeError):
    """A sink's way to refuse a tensor. The model runs on, and the user is told once."""


class CallArguments(NamedTuple):
    """How a layer was called."""

    # Positional and by keyword. None where a compiled graph cannot hand them out.
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None
    tensors: list[Tensor]
    autocast: dict[str, torch.dtype]
    with_gradients: bool
    in_graph: bool


class Sink:
    """Where an attachment delivers. It must not refer back to the attachment or the model."""

    # Whether it needs to know the pass, call and shard, which costs hooks on the ancestors.
    routed = True
    # Whether the tensors that it gets must be part of the autograd graph.
    keeps_graph = False
    wants_arguments = False
    # Whether it would ignore this forward pass. Work that a CUDA graph records is delivered anyway.
    paused = False
    # Set by the attachment before the first hook goes on, since another thread may run the model.
    sites: Sites

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        raise NotImplementedError

    def record_arguments(self, name: str, given: CallArguments, call: Call) -> None:
        """For a routed sink that `wants_arguments`."""

    def record_recomputed(self, site: Site, tensor: Tensor) -> None:
        """A checkpoint made this value a second time."""

    def begin_pass(self, begun: Pass, shard: int) -> None:
        """Called by each replica before its first record of that pass, and maybe again."""
