"""`hx.capture` and the mapping that it returns."""

import functools
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from pyhookext import torch_internals
from pyhookext.arguments import float_dtype, whole_number
from pyhookext.buffers.budget import DEFAULT_SHARE
from pyhookext.buffers.gathering import by_call, pick, read_shards, read_whole
from pyhookext.buffers.sink import CaptureSink, Settings, Stored
from pyhookext.devices.sizes import memory_of
from pyhookext.errors import InvalidValueError, NoDataError, UnsupportedError
from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.compiled import eagerly
from pyhookext.hooks.observer import Observer, Readings, SiteMapping
from pyhookext.hooks.passes import Pass
from pyhookext.hooks.selection import Layers
from pyhookext.hooks.sites import Site, parse_at

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _untraced(
    read: Callable[Concatenate["Captured", _Parameters], _Result],
) -> Callable[Concatenate["Captured", _Parameters], _Result]:
    """Reads may run inside a model, whose compiler or selective checkpoint must not see them."""

    def unwatched(*args: object, **kwargs: object) -> _Result:
        if torch_internals.in_plain_eager():
            return read(*args, **kwargs)  # type: ignore[arg-type]
        with torch_internals.without_dispatch_modes():
            return read(*args, **kwargs)  # type: ignore[arg-type]

    return functools.wraps(read)(lambda *args, **kwargs: eagerly(unwatched, *args, **kwargs))


class _LatestPass(Readings):
    period = "in the latest pass"

    def __init__(self, sink: CaptureSink) -> None:
        self.sink = sink

    def __setstate__(self, state: dict[str, CaptureSink]) -> None:
        (self.sink,) = state.values()  # Version 0.1.0 pickled it under another name.

    def names(self, at: str) -> Iterable[str]:
        return [site[0] for site in self.sink.recorded_sites() if site[1] == at and self.has(site)]

    def has(self, site: Site) -> bool:
        return any(any(self.sink.find(site, p)) for p in self.sink.passes_of(site[0])[-1:])


class Captured(SiteMapping[Tensor]):
    """From layer name to its tensor in the latest pass. Every read returns a new copy."""

    _readings: _LatestPass

    def __init__(self, attachment: Attachment, sink: CaptureSink, at: str | None = None) -> None:
        super().__init__(attachment.sites, _LatestPass(sink), at)
        self._attachment = attachment

    @property
    def _sink(self) -> CaptureSink:
        return self._readings.sink

    def at(self, at: str) -> "Captured":
        """The mapping for another of the observed `at`."""
        return Captured(self._attachment, self._sink, at)

    @_untraced
    def __getitem__(self, name: str) -> Tensor:
        return self._present(name, read_whole(name, self._one_call(name, None)))

    @_untraced
    def calls(self, name: str) -> list[Tensor | None]:
        """One tensor per call of the layer, or None for a call that got no gradient."""
        return [read_whole(name, stored) for stored in self._calls(name, self._latest(name))]

    @_untraced
    def shards(self, name: str, call: int | None = None) -> list[Tensor | None]:
        """One tensor per DataParallel replica, on its own device, or None where it did not run."""
        return read_shards(self._one_call(name, call))

    @_untraced
    def recent(self, name: str, call: int | None = None) -> list[Tensor | None]:
        """The last `last` passes, oldest first, with None for one that left no such tensor."""
        passes = [self._calls(name, each) for each in self._sink.passes_of(name)]
        if not any(passes):
            raise self._no_data(name)
        return [read_whole(name, x[pick(name, len(x), call)]) if x else None for x in passes]

    @_untraced
    def local(self, name: str, call: int | None = None) -> Tensor:
        """Inside `forward`: the tensor of this replica, or of this thread."""
        site = name, self._at
        self._sink.read_in_forward.add(site)
        if torch_internals.in_backward() and not self._at.startswith("grad_"):
            return self._recomputed(site, call)
        assert self._attachment.passes is not None
        state = self._attachment.passes.state()
        stored = self._sink.find(site, state.current) if state.current else ()
        calls = by_call(each for each in stored if each.call.shard == state.shard)
        if not calls and self._sink.is_outside_tap(name):
            return self[name]
        if not calls:
            raise self._sites.no_data(site, self, "in this thread's latest pass")
        own = calls[pick(name, len(calls), call)]
        if state.split is None and own and own[0].call.split:
            # The replicas have returned, and the whole batch is this thread's.
            return self._present(name, read_whole(name, self._one_call(name, call, state.current)))
        return self._present(name, own[0].buffer.read(own[0].call.during.serial) if own else None)

    def _recomputed(self, site: Site, call: int | None) -> Tensor:
        values = self._sink.recomputed(site)
        if not values:
            raise NoDataError(
                f"local({site[0]!r}) was called during backward(), but that layer is not part of "
                "the checkpoint that is being recomputed. Read it outside the checkpointed "
                "function, and pass it in as an argument."
            )
        return values[pick(site[0], len(values), call)].clone()

    def _latest(self, name: str) -> Pass:
        self._attachment.follow_model(self._sites.layer_of(name) if isinstance(name, str) else "")
        self._site_with_data(name)
        return self._sink.passes_of(name)[-1]

    def _calls(self, name: str, during: Pass) -> list[list[Stored]]:
        if (name, self._at) in self._sink.graph_cut:
            raise UnsupportedError(
                f"keep_graph=True cannot keep the graph of {name!r}: a reentrant checkpoint runs "
                "it without one. Pass use_reentrant=False to checkpoint."
            )
        return by_call(self._sink.find((name, self._at), during))

    def _one_call(self, name: str, call: int | None, during: Pass | None = None) -> list[Stored]:
        calls = self._calls(name, during or self._latest(name))
        if not calls:
            raise self._no_data(name)
        return calls[pick(name, len(calls), call)]

    def _present(self, name: str, tensor: Tensor | None) -> Tensor:
        if tensor is None:
            raise self._no_data(name)
        return tensor


class Capture(Observer, Captured):
    """What `capture` returns: the mapping for the first `at`, and the observer itself."""

    def __init__(self, attachment: Attachment, sink: CaptureSink) -> None:
        Captured.__init__(self, attachment, sink)


def capture(
    model: nn.Module,
    layers: Layers,
    *,
    at: str | Iterable[str] = "output",
    keep_graph: bool = False,
    last: int = 1,
    dtype: torch.dtype | None = None,
    max_bytes: int | None = None,
) -> Capture:
    """Keep the tensors of the chosen layers, on their own devices.

        with hx.capture(model, "layer1", at=("output", "grad_output")) as acts:
            model(x).sum().backward()
        acts["layer1"], acts.at("grad_output")["layer1"]

    `keep_graph=True` leaves them in the autograd graph, for losses on features. `last` is the
    number of passes to keep. `dtype` applies to float tensors. `max_bytes` limits the memory per
    device, by default to a quarter of it.
    """
    limit = None if max_bytes is None else whole_number("max_bytes", max_bytes, 0)
    settings = Settings(bool(keep_graph), whole_number("last", last, 1), float_dtype(dtype), limit)
    # Each site lists its passes, at eight bytes for each before any tensor is kept.
    if settings.last > (most := int(memory_of(torch.device("cpu")) * DEFAULT_SHARE) // 8):
        raise InvalidValueError(
            f"Expected last to be at most {most:,}, but found {last!r}: room for all of those "
            "passes is taken at once. To keep a whole data set's activations, use hx.collect."
        )
    sink = CaptureSink(settings)
    return Capture(Attachment(model, layers, parse_at(at), sink), sink)
