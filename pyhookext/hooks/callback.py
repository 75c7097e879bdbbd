"""`hx.hook`: the user's own function, with this library's routing."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.observer import Observer
from pyhookext.hooks.passes import Call
from pyhookext.hooks.selection import Layers
from pyhookext.hooks.sink import Sink
from pyhookext.hooks.sites import Site, parse_at


@dataclass(frozen=True, eq=False)
class Event:
    """One tensor at one site.

    `call` counts the layer's calls within the pass, and `shard` is the DataParallel replica's place
    in the batch. A gradient has the `call` and `shard` of its forward tensor.
    """

    name: str
    at: str
    tensor: Tensor
    call: int
    shard: int


class _Callback(Sink):
    def __init__(self, function: Callable[[Event], Any] | None = None) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model must not call into the original's function.
        return _Callback, ()

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        if self._function is None:
            return
        alias = tensor.detach()
        reference = weakref.ref(alias)
        self._function(Event(*site, alias, call.number, call.shard))
        del alias
        # Only a tensor that the function kept is copied, before an in-place op can reach it.
        kept = reference()
        if kept is not None and type(kept) is Tensor:
            kept.data = kept.clone()


def hook(
    model: nn.Module,
    layers: Layers,
    fn: Callable[[Event], Any],
    *,
    at: str | Iterable[str] = "output",
) -> Observer:
    """Call `fn(event)` for every tensor at the chosen sites.

        with hx.hook(model, "conv2", print, at=("input", "output", "grad_output")):
            model(x).sum().backward()

    `event.tensor` is detached and shares the model's memory while `fn` runs, so do not write to it.
    It is safe to keep. What `fn` returns is ignored.
    """
    if not callable(fn):
        raise InvalidTypeError(
            f"Expected a function, but found {type_name(fn)}. Call hook(model, layers, fn)."
        )
    return Observer(Attachment(model, layers, parse_at(at), _Callback(fn)))
