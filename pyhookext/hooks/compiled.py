"""Hooks under torch.compile.

A traced hook becomes an op with an ordered side effect, whose body calls the eager code. Gradient
hooks are put on while autograd itself is traced, so they follow the same rules as in eager mode.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyhookext import torch_internals
from pyhookext.hooks import gradients
from pyhookext.hooks.probe import Arguments, Listener, Probe, probe_of
from pyhookext.hooks.tensors import Suffixed, suffixed_arguments
from pyhookext.torch_internals import compiler
from pyhookext.torch_internals.lookup import announce_missing

_Result = TypeVar("_Result")
_library = torch.library.Library("pyhookext", "FRAGMENT")
_ops = torch.ops.pyhookext
# Tells the calls of one layer within a graph apart.
_call_ids = itertools.count()


def observe(
    listener: Listener, probe: Probe, label: str, tensors: Suffixed, arguments: Arguments | None
) -> None:
    """Traced by torch.compile. `label` follows the probe's name."""
    if not _is_observable():
        return
    if listener.keeps_graph:
        # An op cannot hand out a tensor that is still in the autograd graph.
        eagerly(_observe_eagerly, probe, label, tensors, arguments)
        return
    wanted = listener.wants_gradients
    inputs = [x for _, x in suffixed_arguments(*arguments)] if wanted and arguments else None
    suffixes, values = [suffix for suffix, _ in tensors], [value for _, value in tensors]
    flags = wanted, listener.routed
    _observe_in_graph(probe.token, label, suffixes, values, inputs, *flags, _backward_pass())


def send(probe: Probe, label: str, values: list[Tensor]) -> None:
    """Traced by torch.compile. The probe gets the values, and none of their gradients."""
    if _is_observable():
        suffixes = [""] * len(values)
        _observe_in_graph(probe.token, label, suffixes, values, None, False, True, _backward_pass())


def cross(probe: Probe) -> None:
    """Traced by torch.compile."""
    if _is_observable():
        _cross_in_graph(probe.token, _backward_pass())


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def eagerly(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Call `function` out of the compiler's sight, behind a graph break if need be."""
    result: _Result = _call_eagerly(function, *args, **kwargs)
    return result


_call_eagerly = _call


def _is_observable() -> bool:
    """Runs while a hook is traced. An exported program must run without this library."""
    if torch.compiler.is_exporting():
        return False
    with compiler.noting_what_is_missing():
        for name in _OPS:
            compiler.keep_out_of_cuda_graphs(f"pyhookext::{name}")
    if compiler.missing:
        announce_missing(compiler.missing[0], "layers in compiled code are not observed")
    return not compiler.missing


def _backward_pass() -> int:
    return torch_internals.backward_pass_id()


def _is_recomputed(compiled_during: int) -> bool:
    """Whether a checkpoint inside the graph is being traced a second time.

    That happens in a backward pass of the tracer's own. The graph itself may be compiled in one
    of the user's, if the checkpoint is around it.
    """
    return _backward_pass() not in (-1, compiled_during)


def _observe_eagerly(
    probe: Probe | None,
    label: str,
    tensors: Suffixed,
    arguments: Arguments | None,
    call_id: int | None = None,
) -> None:
    if probe:
        probe.from_graph(label, tensors, arguments, call_id)


def _observe_in_graph(
    token: Tensor,
    label: str,
    suffixes: list[str],
    values: list[Tensor],
    inputs: list[Tensor] | None,
    wants_gradients: bool,
    routed: bool,
    compiled_during: int,
) -> None:
    arguments = None if inputs is None else (tuple(inputs), dict[str, Any]())
    if type(token) is Tensor:
        # A backend that traces no further runs this function with the real tensors.
        tensors = list(zip(suffixes, values, strict=True))
        _observe_eagerly(probe_of(token), label, tensors, arguments)
        return
    if _is_recomputed(compiled_during):
        return
    if transform := torch_internals.active_transform():
        _ops.skip(token, label, transform)
        return
    call_id = next(_call_ids)
    _ops.observe(token, label, suffixes, [torch_internals.local_tensor(x) for x in values], call_id)
    for suffix, value in zip(suffixes, values, strict=True):
        if wants_gradients and value.requires_grad and torch.is_grad_enabled():
            deliver = functools.partial(_deliver_in_graph, token, label, suffix, call_id)
            key = id(token), label, suffix, call_id if routed else None
            gradients.hook_result(value, key, deliver, arguments, traced=True)


def _deliver_in_graph(
    token: Tensor, label: str, suffix: str, call_id: int, gradient: Tensor | None
) -> None:
    if gradient is not None:
        _ops.observe_gradient(token, label, suffix, torch_internals.local_tensor(gradient), call_id)


def _cross_in_graph(token: Tensor, compiled_during: int) -> None:
    if type(token) is Tensor:
        _run_cross(token)
    elif not (_is_recomputed(compiled_during) or torch_internals.active_transform()):
        _ops.cross(token)


def _run_observe(
    token: Tensor, label: str, suffixes: list[str], values: list[Tensor], call_id: int
) -> None:
    _observe_eagerly(
        probe_of(token), label, list(zip(suffixes, values, strict=True)), None, call_id
    )


def _run_gradient(token: Tensor, label: str, suffix: str, gradient: Tensor, call_id: int) -> None:
    if (probe := probe_of(token)) and probe.listener:
        name = probe.name + label
        probe.listener.observe_compiled_gradient(name, probe.side, suffix, gradient, call_id)


def _run_cross(token: Tensor) -> None:
    if (probe := probe_of(token)) and probe.listener:
        probe.listener.cross(probe.name, probe.side, True)


def _run_skip(token: Tensor, label: str, transform: str) -> None:
    if (probe := probe_of(token)) and probe.listener:
        probe.listener.skip(probe.name + label, transform)


_OPS: dict[str, tuple[str, Callable[..., None]]] = {
    "observe": (", str label, str[] suffixes, Tensor[] values, int call_id", _run_observe),
    "observe_gradient": (", str label, str suffix, Tensor gradient, int call_id", _run_gradient),
    "cross": ("", _run_cross),
    "skip": (", str label, str transform", _run_skip),
}


def prepare() -> Callable[[], None]:
    """Call before the first hook goes on. The result stops waiting for the compiler's import."""
    return compiler.when_compiler_loads(_prepare_compiler)


def _prepare_compiler() -> None:
    _register()
    try:
        compiler.guard_on_hooks()
    except (AttributeError, KeyError) as error:
        announce_missing(str(error), "code that was compiled without hooks may ignore them")


@functools.cache
def _register() -> None:
    global _call_eagerly  # noqa: PLW0603
    _call_eagerly = torch.compiler.disable(
        _call,
        reason="pyhookext cannot compile keep_graph=True, reads of a capture, or a monitor's step. "
        "Read and step outside the compiled function, or drop fullgraph=True.",
    )
    for constant in (_is_observable, _backward_pass):
        torch.compiler.assume_constant_result(constant)
    with compiler.noting_what_is_missing():
        _define_ops()


def _define_ops() -> None:
    # The bodies are Python, which the replay of a CUDA graph would leave out.
    tags = (torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout)
    for name, (parameters, body) in _OPS.items():
        _library.define(f"{name}(Tensor token{parameters}) -> ()", tags=tags)
        compiler.never_compile_alone(body)
        _library.impl(name, body, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"pyhookext::{name}", lambda *arguments: None, lib=_library)
        compiler.keep_in_order(getattr(_ops, name).default)
    for function in (_observe_in_graph, _cross_in_graph):
        torch.compiler.allow_in_graph(function)
        torch.fx.node.has_side_effect(function)
