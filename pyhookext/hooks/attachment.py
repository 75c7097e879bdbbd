"""The hooks of one observer on one model, and the way from a tensor to the observer's sink."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from pyhookext import torch_internals
from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.hooks import gradients, recomputation
from pyhookext.hooks.module_hooks import (
    Arguments,
    EnterHook,
    InputHook,
    LeaveHook,
    ModuleHook,
    OutputHook,
)
from pyhookext.hooks.passes import UNROUTED, Call, Pass, PassTracker
from pyhookext.hooks.selection import Layers, ancestors, select
from pyhookext.hooks.sites import Site, Sites
from pyhookext.hooks.tensors import suffixed_arguments
from pyhookext.wrappers import named_layers

_GRADIENT_OF = {"input": "grad_input", "output": "grad_output"}
_NO_GRADIENT = "autograd does not track that tensor, so it has no gradient."
_VIEW_CHANGED = (
    "no gradient has reached it. Either backward() has not run, or the tensor is a view that was "
    "then changed in place, which hides its gradient. Make that op out-of-place."
)


class UnobservableError(InvalidTypeError):
    """A sink's way to refuse a tensor. The model runs on, and the user is told once."""


class Sink:
    """Where an attachment delivers. It must not refer back to the attachment or the model."""

    # Whether it needs to know the pass, call and shard, which costs hooks on the ancestors.
    routed = True

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        raise NotImplementedError

    def record_recomputed(self, site: Site, tensor: Tensor) -> None:
        """A checkpoint made this value a second time."""

    def begin_pass(self, begun: Pass, shard: int) -> None:
        """Called by each replica, before its first record of that pass."""


class Attachment:
    """The model keeps it alive, and it refers to the model only weakly, so there is no cycle."""

    def __init__(self, model: nn.Module, layers: Layers, ats: tuple[str, ...], sink: Sink) -> None:
        named = dict(named_layers(model))
        chosen = select(named, layers)
        self.sites, self.sink, self.closed = Sites(named, chosen, ats), sink, False
        self._handles: list[RemovableHandle] = []
        self._start()

        outer = ancestors(named, chosen) if sink.routed else {}
        plan = [
            (EnterHook, outer),
            (InputHook, chosen if "input" in self._sides else {}),
            (OutputHook, chosen if "output" in self._sides else {}),
            (LeaveHook, outer),
        ]
        try:
            for kind, modules in plan:
                for name, module in modules.items():
                    self._handles.append(kind(name, self).register(module))
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        ats = self.sites.ats
        self._sides = [side for side, grad in _GRADIENT_OF.items() if side in ats or grad in ats]
        self._leaf_hooks = gradients.LeafHooks()
        self.passes = PassTracker(self.sink.begin_pass) if self.sink.routed else None

    def close(self) -> None:
        self.closed = True
        for handle in self._handles:
            handle.remove()
        self._handles = []
        self._leaf_hooks.remove_all()

    def __getstate__(self) -> tuple[Any, ...]:
        """A model that holds its own observer gets a working one when it is copied."""
        hooks = [torch_internals.hook_behind(handle) for handle in self._handles]
        return self.sites, self.sink, self.closed, self._handles, hooks

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.sites, self.sink, self.closed, self._handles, hooks = state
        self._start()
        for hook in hooks:
            if isinstance(hook, ModuleHook):
                hook.listener = self

    def cross(self, name: str, entering: bool) -> None:
        if self.passes and not (
            torch_internals.in_backward() or torch_internals.active_transform()
        ):
            self.passes.enter(name) if entering else self.passes.leave(name)

    def tap(self, name: str, tensor: Tensor) -> None:
        """Observe `tensor` as the input and output of a layer that changes nothing."""
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise InvalidTypeError(
                f"Expected tap(name, tensor), but found {type_name(name)} and {type_name(tensor)}."
            )
        if name in self.sites.kinds:
            raise InvalidValueError(f"{name!r} is an observed layer. Give the tap another name.")
        if not self.closed:
            self.observe(name, "tap", [("", tensor)], None)

    def observe(
        self, name: str, side: str, tensors: list[tuple[str, Tensor]], arguments: Arguments | None
    ) -> None:
        if torch_internals.in_plain_eager():
            self._observe(name, side, tensors, arguments)
        elif transform := torch_internals.active_transform():
            for at in self.sites.ats:
                self.sites.skip((name, at), f"Tensors cannot be read inside {transform}.")
        else:
            with torch_internals.without_dispatch_modes():
                self._observe(name, side, tensors, arguments)

    def _observe(
        self, name: str, side: str, tensors: list[tuple[str, Tensor]], arguments: Arguments | None
    ) -> None:
        call: Call | None
        recomputing = torch_internals.in_backward()
        if recomputing:
            call = recomputation.recall((id(self), name, side))
        elif self.passes is None:
            call = UNROUTED
        else:
            call = self.passes.tap(name) if side == "tap" else self.passes.call(name, side)

        ats, wants_gradient = self.sites.ats, False
        for at in self._sides if side == "tap" else (side,):
            if not tensors:
                for each in (at, _GRADIENT_OF[at]):
                    self.sites.notes[name, each] = f"the layer's {at} holds no tensor."
            if at in ats:
                for suffix, tensor in tensors:
                    self._deliver((name + suffix, at), tensor, None if recomputing else call)
            if call and _GRADIENT_OF[at] in ats:
                wants_gradient = True
                for suffix, tensor in tensors:
                    self._hook_gradient((name + suffix, _GRADIENT_OF[at]), tensor, call, arguments)
        if call and wants_gradient:
            recomputation.remember((id(self), name, side), call)

    def _deliver(self, site: Site, tensor: Tensor, call: Call | None) -> None:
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

    def _hook_gradient(
        self, site: Site, tensor: Tensor, call: Call, arguments: Arguments | None
    ) -> None:
        notes = self.sites.notes
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            notes[site] = _NO_GRADIENT
            return
        notes.pop(site, None)
        # The graph must not keep the observer alive: the observer may be keeping the graph.
        deliver = functools.partial(_deliver_gradient, weakref.ref(self), site, call)
        # Reading grad_fn also refreshes a view that was changed through an alias, on which
        # register_hook would crash.
        if tensor.grad_fn is None:
            self._leaf_hooks.add((site, call.number, call.shard), tensor, deliver)
            return
        base = torch_internals.view_base(tensor)
        if base is None or type(tensor) is not Tensor or tensor.is_nested:
            tensor.register_hook(unserializable_hook(deliver))
            return
        notes[site] = _VIEW_CHANGED
        if arguments is None:
            owns_base = gradients.is_linear_result(tensor, base)
        else:
            inputs = (each for _, each in suffixed_arguments(*arguments))
            owns_base = gradients.is_made_by_layer(base, inputs)
        gradients.hook_view(tensor, base, deliver, owns_base=owns_base)


def _deliver_gradient(
    reference: weakref.ref[Attachment], site: Site, call: Call, gradient: Tensor | None
) -> None:
    attachment = reference()
    if attachment is None or attachment.closed or gradient is None:
        return
    if torch_internals.active_transform() or torch_internals.is_batched(gradient):
        attachment.sites.skip(site, "Batched gradients cannot be read.")
    elif torch_internals.in_plain_eager():
        attachment._deliver(site, gradient, call)
    else:
        with torch_internals.without_dispatch_modes():
            attachment._deliver(site, gradient, call)
