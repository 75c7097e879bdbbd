"""`hx.hook`: the user's own function, with this library's routing."""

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
from pyhookext.hooks.tensors import suffixed_tensors

_IGNORED = (
    "pyhookext only observes, so the model goes on with its own tensor. To replace an output, use "
    "register_forward_hook. Return None to silence this."
)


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
    def __init__(self, function: Callable[[Event], Any] | None = None, copy: bool = True) -> None:
        self._function, self._copy = function, copy

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model must not call into the original's function.
        return _Callback, ()

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        if self._function is None:
            return
        # Copied beforehand, since an array that the function keeps cannot be moved afterwards.
        own = tensor.detach().clone() if self._copy else tensor.detach()
        result = self._function(Event(*site, own, call.number, call.shard))
        if result is not None and isinstance(result, Tensor | tuple) and suffixed_tensors(result):
            what = f"The hook's function returned a tensor for {site[0]!r}, which is ignored."
            self.sites.announce(what, _IGNORED)


def hook(
    model: nn.Module,
    layers: Layers,
    fn: Callable[[Event], Any],
    *,
    at: str | Iterable[str] = "output",
    copy: bool = True,
) -> Observer:
    """Call `fn(event)` for every tensor at the chosen sites.

        with hx.hook(model, "conv2", print, at=("input", "output", "grad_output")):
            model(x).sum().backward()

    `event.tensor` is a detached copy, so all of it is safe to keep. With `copy=False` it shares
    the model's memory instead: do not write to it, and keep nothing of it once `fn` has returned.
    What `fn` returns is ignored.
    """
    if not callable(fn):
        raise InvalidTypeError(
            f"Expected a function, but found {type_name(fn)}. Call hook(model, layers, fn)."
        )
    return Observer(Attachment(model, layers, parse_at(at), _Callback(fn, bool(copy))))
