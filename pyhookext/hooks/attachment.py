"""The hooks of one observer on one model, and the way from a tensor to the observer's sink."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pyhookext import torch_internals
from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.hooks import compiled, compiled_calls, gradients, passes, recomputation
from pyhookext.hooks.masks import Mask
from pyhookext.hooks.module_hooks import EnterHook, InputHook, LeaveHook, OutputHook
from pyhookext.hooks.passes import UNROUTED, Call, PassTracker
from pyhookext.hooks.probe import Arguments, Probe
from pyhookext.hooks.selection import Layers, ancestors, select
from pyhookext.hooks.sink import Sink, UnobservableError
from pyhookext.hooks.sites import NO_GRADIENT, Site, Sites
from pyhookext.hooks.tensors import Suffixed, tensors_in
from pyhookext.kernels.streams import is_capturing
from pyhookext.torch_internals import in_plain_forward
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
        chosen = select(named, layers)
        self.sites, self.sink, self.closed = Sites(named, chosen, ats), sink, False
        self._handles: list[RemovableHandle] = []
        sink.sites = self.sites
        self._start()
        self._model = weakref.ref(named[""])
        self._attach(named, chosen)

    def follow_model(self) -> None:
        """Move the hooks to the modules that bear the chosen names now. Cheap if none changed.

        Give the constructor the user's own `layers`, so that new layers can be matched too.
        """
        model = self._model and self._model()
        if model is None or self.closed:
            return
        named = dict(named_layers(model))
        if any(named.get(name) is not module() for name, module in self._chosen.items()):
            for handle in self._handles:
                handle.remove()
            self._handles = []
            self._attach(named, {name: named[name] for name in self._chosen if name in named})

    def _attach(self, named: dict[str, nn.Module], chosen: dict[str, nn.Module]) -> None:
        self._chosen = {name: weakref.ref(module) for name, module in chosen.items()}
        outer = ancestors(named, chosen) if self.sink.routed else {}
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
        self._model: weakref.ref[nn.Module] | None = None
        compiled.prepare()
        passes.intercept_data_parallel()
        ats = self.sites.ats
        self._sides = [side for side, grad in _GRADIENT_OF.items() if side in ats or grad in ats]
        # For each side: the `at` of its values, and the `at` of its gradients.
        self._wanted: dict[str, tuple[list[str], list[str]]] = {}
        for side, among in (("input", ["input"]), ("output", ["output"]), ("tap", self._sides)):
            grads = [_GRADIENT_OF[at] for at in among if _GRADIENT_OF[at] in ats]
            self._wanted[side] = [at for at in among if at in ats], grads
        self.wants_gradients = bool(self._wanted["tap"][1])
        self.keeps_graph = self.sink.keeps_graph
        self.mask: Mask | None = None
        self.suspended = False
        self._leaf_hooks = gradients.LeafHooks()
        self._taps = Probe("", weakref.proxy(self))  # A proxy, so that there is no cycle.
        self.passes = PassTracker(self.sink.begin_pass) if self.sink.routed else None

    def close(self) -> None:
        self.closed = True
        for handle in self._handles:
            handle.remove()
        self._handles, self.mask = [], None
        self._leaf_hooks.remove_all()

    def __getstate__(self) -> tuple[Any, ...]:
        """A model that holds its own observer gets a working one when it is copied."""
        hooks = [torch_internals.hook_behind(handle) for handle in self._handles]
        return self.sites, self.sink, self.closed, self._handles, hooks

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.sites, self.sink, self.closed, self._handles, hooks = state
        self._start()
        for hook in hooks:
            if isinstance(hook, Probe):
                hook.listener = self

    def cross(self, name: str, side: str) -> None:
        if self.passes and (in_plain_forward() or not _is_hidden_forward()):
            self.passes.enter(name) if side == "enter" else self.passes.leave(name)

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
        mark: int | None = None,
    ) -> None:
        """`mark` is given where the tensors come from inside a compiled graph."""
        if self.suspended or (
            self.sink.paused and not any(is_capturing(tensor.device) for _, tensor in tensors)
        ):
            return None
        call: Call | None = UNROUTED
        recomputing = False
        if not in_plain_forward():
            if transform := torch_internals.active_transform():
                return self.skip(name, transform)
            if not torch_internals.in_plain_eager():
                with torch_internals.without_dispatch_modes():
                    return self.observe(name, side, tensors, arguments, mark)
            recomputing, call = True, recomputation.recall((id(self), name, side))
        elif self.passes is not None or self.mask is not None:
            call = self._route(name, side)

        value_ats, gradient_ats = self._wanted[side]
        for at in value_ats:
            for suffix, tensor in tensors:
                self.deliver((name + suffix, at), tensor, None if recomputing else call)
        if not tensors:
            for at in (*value_ats, *gradient_ats):
                self.sites.notes[name, at] = f"the layer's {side} holds no tensor."
        if call and gradient_ats:
            for suffix, tensor in tensors:
                sites = [(name + suffix, at) for at in gradient_ats]
                if mark is None:
                    self._hook_gradient(sites, tensor, call, arguments)
                elif compiled_calls.expect((id(self), name + suffix, mark), tensor, call):
                    self._hook_tensor(sites, tensor, call, None)
            recomputation.remember((id(self), name, side), call)
        return None

    def observe_compiled_gradient(
        self, name: str, side: str, suffix: str, gradient: Tensor, mark: int
    ) -> None:
        if not self.suspended and (
            call := compiled_calls.expected((id(self), name + suffix, mark))
        ):
            sites = [(name + suffix, at) for at in self._wanted[side][1]]
            _deliver_gradient(weakref.ref(self), sites, call, gradient)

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
        self, sites: list[Site], tensor: Tensor, call: Call, arguments: Arguments | None
    ) -> None:
        note: str | None = NO_GRADIENT
        if tensor.requires_grad and torch.is_grad_enabled():
            note = _VIEW_CHANGED if self._hook_tensor(sites, tensor, call, arguments) else None
        for site in sites:
            if note:
                self.sites.notes[site] = note
            else:
                self.sites.notes.pop(site, None)

    def _hook_tensor(
        self, sites: list[Site], tensor: Tensor, call: Call, arguments: Arguments | None
    ) -> bool:
        """Says whether an in-place op could yet hide the gradient."""
        # The graph must not keep the observer alive: the observer may be keeping the graph.
        deliver = functools.partial(_deliver_gradient, weakref.ref(self), sites, call)
        # Reading grad_fn also refreshes a view that was changed through an alias, on which
        # register_hook would crash.
        if tensor.grad_fn is None:
            self._leaf_hooks.add((sites[0], call.number, call.shard), tensor, deliver)
            return False
        return gradients.hook_result(tensor, deliver, arguments and tensors_in(*arguments))


def _is_hidden_forward() -> bool:
    return torch_internals.in_backward() or torch_internals.active_transform() is not None


def _deliver_gradient(
    reference: weakref.ref[Attachment], sites: list[Site], call: Call, gradient: Tensor | None
) -> None:
    attachment = reference()
    if attachment is None or attachment.closed or gradient is None:
        return
    for site in sites:
        if torch_internals.active_transform() or torch_internals.is_batched(gradient):
            attachment.sites.skip(site, "Batched gradients cannot be read.")
        elif torch_internals.in_plain_eager():
            attachment.deliver(site, gradient, call)
        else:
            with torch_internals.without_dispatch_modes():
                attachment.deliver(site, gradient, call)


never_compile_alone(_deliver_gradient)
