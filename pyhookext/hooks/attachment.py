"""The hooks of one observer on one model, and the way from a tensor to the observer's sink."""

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from pyhookext import torch_internals
from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.hooks import compiled, compiled_calls, global_hooks, gradients, passes, recomputation
from pyhookext.hooks.layer_hooks import LayerHooks, Saved
from pyhookext.hooks.masks import Mask
from pyhookext.hooks.passes import UNROUTED, Call, PassTracker
from pyhookext.hooks.probe import Arguments, Probe
from pyhookext.hooks.selection import Layers, Selection
from pyhookext.hooks.sink import CallArguments, Sink, UnobservableError
from pyhookext.hooks.sites import NO_GRADIENT, Site, Sites
from pyhookext.hooks.tensors import Suffixed
from pyhookext.kernels.streams import is_capturing
from pyhookext.torch_internals import (
    in_function_forward,
    in_fx_trace,
    in_plain_eager,
    in_plain_forward,
    is_batched,
    without_dispatch_modes,
)
from pyhookext.torch_internals.compiler import never_compile_alone
from pyhookext.wrappers import named_layers

_GRADIENT_OF = {"input": "grad_input", "output": "grad_output"}
_VIEW_CHANGED = (
    "no gradient has reached it. Either backward() has not run, or the tensor is a view that was "
    "then changed in place, which hides its gradient. Make that op out-of-place."
)


class Attachment:
    """The model keeps it alive, and it refers to the model only weakly, so there is no cycle."""

    def __init__(self, model: nn.Module, layers: Layers, ats: tuple[str, ...], sink: Sink) -> None:
        named = dict(named_layers(model))
        selection = Selection.parse(named, layers)
        sink.sites = Sites(named, selection.among(named), ats)
        self._start(sink.sites, sink, selection)
        try:
            global_hooks.acquire(self._layers)
            self._layers.attach(named)
        except BaseException:
            self.close()
            raise

    def _start(self, sites: Sites, sink: Sink, selection: Selection) -> None:
        self.sites, self.sink, self.closed = sites, sink, False
        ats = sites.ats
        sides = [side for side, grad in _GRADIENT_OF.items() if side in ats or grad in ats]
        # For each side: the `at` of its values, and the `at` of its gradients.
        self._wanted: dict[str, tuple[list[str], list[str]]] = {}
        for side, among in (("input", ["input"]), ("output", ["output"]), ("tap", sides)):
            grads = [_GRADIENT_OF[at] for at in among if _GRADIENT_OF[at] in ats]
            self._wanted[side] = [at for at in among if at in ats], grads
        self.wants_gradients = bool(self._wanted["tap"][1])
        self.keeps_graph, self.routed = sink.keeps_graph, sink.routed
        self.mask: Mask | None = None
        self.suspended = False
        self.passes = PassTracker(sink.begin_pass) if sink.routed else None
        # An autograd graph must not keep the observer alive: the observer may be keeping the graph.
        self._weak = weakref.ref(self)
        self._leaf_hooks = gradients.LeafHooks()
        self._taps = Probe("", weakref.proxy(self))  # A proxy, so that there is no cycle.
        hooks = [*sides, *(["arguments"] if sink.wants_arguments else [])]
        self._layers = LayerHooks(self, selection, sites, hooks)

    def follow_model(self, name: str | None = None) -> None:
        """Move the hooks to the modules that bear the chosen names now. Cheap if none changed.

        An assignment of a layer is followed as it happens. This finds the other changes, or with
        `name` those to that one layer.
        """
        self._layers.follow(name=name)

    def close(self) -> None:
        try:
            self.follow_model()  # The last chance to say that calls were missed.
        finally:
            self.closed, self.mask = True, None
            self._layers.detach()
            self._leaf_hooks.remove_all()
            if self.passes:
                self.passes.forget_running_call()
            global_hooks.release(self._layers)

    def __getstate__(self) -> tuple[Any, ...]:
        """A model that holds its own observer gets a working one when it is copied."""
        return self.sites, self.sink, self.closed, self._layers.save()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        sites, sink, closed, *rest = state
        selection, named, hooks = rest[0] if len(rest) == 1 else _from_version_1(*rest)
        sink.sites = sites
        self._start(sites, sink, selection)
        self.closed = closed
        if not closed:
            global_hooks.acquire(self._layers)
            self._layers.restore(named, hooks)

    def cross(self, name: str, side: str, in_graph: bool) -> None:
        if self.passes is None or not (in_plain_forward() or _is_real_forward()) or in_fx_trace():
            return
        if side == "leave":
            self.passes.leave(name)
        elif not self.suspended and self.passes.enter(name, in_graph):
            # A graph that is running already will not call the hooks that go on now.
            self._layers.follow(in_time=not in_graph)

    def tap(self, name: str, tensor: Tensor) -> None:
        """Observe `tensor` as the input and output of a layer that changes nothing."""
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise InvalidTypeError(
                f"Expected tap(name, tensor), but found {type_name(name)} and {type_name(tensor)}."
            )
        if name in self.sites.kinds:
            raise InvalidValueError(f"{name!r} is an observed layer. Give the tap another name.")
        if self.closed:
            return
        if torch.compiler.is_dynamo_compiling():
            compiled.observe(self, self._taps, name, [("", tensor)], None)
        else:
            self.observe(name, "tap", [("", tensor)], None)

    def skip(self, name: str, transform: str) -> None:
        for at in self.sites.ats:
            self.sites.skip((name, at), f"Tensors cannot be read inside {transform}.")

    def observe(
        self,
        name: str,
        side: str,
        tensors: Suffixed,
        arguments: Arguments | None,
        call_id: int | None = None,
    ) -> None:
        """`call_id` is given where the tensors come from inside a compiled graph."""
        if self.suspended or (self.sink.paused and not _in_cuda_graph(tensors)):
            return None
        if not tensors and in_fx_trace():
            return None
        call: Call | None
        if in_plain_forward():
            plain = self.passes is None and self.mask is None
            call = value_call = UNROUTED if plain else self._route(name, side)
        elif torch.compiler.is_exporting():
            return None
        elif transform := torch_internals.active_transform():
            return self.skip(name, transform)
        elif not in_plain_eager():
            with without_dispatch_modes():
                return self.observe(name, side, tensors, arguments, call_id)
        else:
            call, value_call = recomputation.recall((id(self), name, side)), None

        value_ats, gradient_ats = self._wanted[side]
        if not tensors:
            for at in (*value_ats, *gradient_ats):
                self.sites.notes[name, at] = f"the layer's {side} holds no tensor."
        for at in value_ats:
            for suffix, tensor in tensors:
                self.deliver((name + suffix, at), tensor, value_call)
        if gradient_ats and call:
            for suffix, tensor in tensors:
                if call_id is None or compiled_calls.expect(
                    (id(self), name + suffix, call_id), tensor, call
                ):
                    for at in gradient_ats:
                        self._hook_gradient((name + suffix, at), tensor, call, arguments, call_id)
            if in_function_forward():
                recomputation.remember((id(self), name, side), call)
        return None

    def observe_output(self, site: Site, tensor: Tensor, arguments: Arguments) -> None:
        """`observe` without its loops, for what most hooks get: one plain output, in eager mode."""
        if self.suspended or (self.sink.paused and not tensor.is_cuda):
            return None
        name = site[0]
        if self.sink.paused or tensor.is_meta or not in_plain_forward():
            return self.observe(name, "output", [("", tensor)], arguments)
        plain = self.passes is None and self.mask is None
        call = UNROUTED if plain else self._route(name, "output")
        wants_value, wants_gradient = self._wanted["output"]
        if wants_value:
            try:
                self.sink.record(site, tensor, call)
            except UnobservableError as error:
                self.sites.skip(site, str(error))
        if wants_gradient:
            self._hook_gradient((name, "grad_output"), tensor, call, arguments, None)
            if in_function_forward():
                recomputation.remember((id(self), name, "output"), call)
        return None

    def observe_arguments(self, name: str, given: CallArguments) -> None:
        if self.suspended or self.sink.paused or not _is_real_forward() or in_fx_trace():
            return
        call = self._route(name, "arguments")
        with contextlib.nullcontext() if in_plain_eager() else without_dispatch_modes():
            self.sink.record_arguments(name, given, call)

    def observe_compiled_gradient(
        self, name: str, side: str, suffix: str, gradient: Tensor, call_id: int
    ) -> None:
        if not self.suspended and (
            call := compiled_calls.expected((id(self), name + suffix, call_id))
        ):
            for at in self._wanted[side][1]:
                _deliver_gradient(self._weak, (name + suffix, at), call, gradient)

    def deliver(self, site: Site, tensor: Tensor, call: Call | None) -> None:
        """`call` is None for a value that a checkpoint made a second time."""
        if tensor.is_meta or (type(tensor) is not Tensor and torch_internals.is_fake(tensor)):
            self.sites.notes[site] = "it ran on meta or fake tensors, which have no values."
            return
        try:
            if call is None:
                self.sink.record_recomputed(site, tensor)
            else:
                self.sink.record(site, tensor, call)
        except UnobservableError as error:
            self.sites.skip(site, str(error))

    def _route(self, name: str, side: str) -> Call:
        call = UNROUTED
        if self.passes is not None:
            call = self.passes.tap(name) if side == "tap" else self.passes.call(name, side)
        return call if self.mask is None else call._replace(mask=passes.own_part(self.mask))

    def _hook_gradient(
        self,
        site: Site,
        tensor: Tensor,
        call: Call,
        arguments: Arguments | None,
        call_id: int | None,
    ) -> None:
        notes = self.sites.notes
        # A compiled graph runs with gradients off, and still has them.
        if not (tensor.requires_grad and (is_grad_enabled() or call_id is not None)):
            notes[site] = NO_GRADIENT
            return
        deliver = functools.partial(_deliver_gradient, self._weak, site, call)
        # A tensor that comes by again keeps one hook, so that its gradient counts once.
        key = id(self), site, call.number, call.shard
        # Reading grad_fn also refreshes a view that was changed through an alias, on which
        # register_hook would crash.
        if tensor.grad_fn is None:
            self._leaf_hooks.add(key, tensor, deliver)
        elif gradients.hook_result(tensor, key, deliver, arguments):
            notes[site] = _VIEW_CHANGED
            return
        if site in notes:
            notes.pop(site, None)


def _from_version_1(
    handles: list[Any], hooks: list[Any]
) -> tuple[Selection, dict[str, Any], Saved]:
    """Such a pickle does not say which model is observed, so the copy cannot follow changes."""
    saved: Saved = {}
    for hook, handle in zip(hooks, handles, strict=True):
        if isinstance(hook, Probe):
            saved.setdefault(hook.name, []).append((hook, handle))  # type: ignore[arg-type]
    return Selection(), {}, saved


def _in_cuda_graph(tensors: Suffixed) -> bool:
    for _, tensor in tensors:  # noqa: SIM110  A generator would double the cost of a paused hook.
        if tensor.is_cuda and is_capturing(tensor.device):
            return True
    return False


def _is_real_forward() -> bool:
    """As opposed to a recomputation, a transform or an export."""
    return not (
        torch_internals.in_backward()
        or torch_internals.active_transform()
        or torch.compiler.is_exporting()
    )


def _deliver_gradient(
    reference: weakref.ref[Attachment], site: Site, call: Call, gradient: Tensor | None
) -> None:
    attachment = reference()
    if attachment is None or attachment.closed or gradient is None:
        return
    if in_plain_eager() and not is_batched(gradient):
        attachment.deliver(site, gradient, call)
    elif torch_internals.active_transform() or is_batched(gradient):
        attachment.sites.skip(site, "Batched gradients cannot be read.")
    else:
        with without_dispatch_modes():
            attachment.deliver(site, gradient, call)


# A compiled function may run a backward pass, or attach and close.
for _function in (_deliver_gradient, Attachment.__init__, Attachment.close):
    never_compile_alone(_function)
