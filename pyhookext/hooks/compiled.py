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

_Result = TypeVar("_Result")
_library = torch.library.Library("pyhookext", "FRAGMENT")
_ops = torch.ops.pyhookext
# Tells the calls of one layer within a graph apart.
_marks = itertools.count()


def observe(
    listener: Listener, probe: Probe, label: str, tensors: Suffixed, arguments: Arguments | None
) -> None:
    """Traced by torch.compile. `label` follows the probe's name."""
    if listener.keeps_graph:
        # An op cannot hand out a tensor that is still in the autograd graph.
        eagerly(_observe_eagerly, probe, label, tensors, arguments)
        return
    wanted = listener.wants_gradients
    inputs = [x for _, x in suffixed_arguments(*arguments)] if wanted and arguments else None
    suffixes, values = [suffix for suffix, _ in tensors], [value for _, value in tensors]
    _observe_in_graph(probe.token, label, suffixes, values, inputs, wanted, _backward_pass())


def cross(probe: Probe) -> None:
    """Traced by torch.compile."""
    _cross_in_graph(probe.token, _backward_pass())


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def eagerly(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Call `function` out of the compiler's sight, behind a graph break if need be."""
    result: _Result = _call_eagerly(function, *args, **kwargs)
    return result


_call_eagerly = _call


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
    mark: int | None = None,
) -> None:
    if probe and probe.listener:
        probe.listener.observe(probe.name + label, probe.side, tensors, arguments, mark)


def _observe_in_graph(
    token: Tensor,
    label: str,
    suffixes: list[str],
    values: list[Tensor],
    inputs: list[Tensor] | None,
    wants_gradients: bool,
    compiled_during: int,
) -> None:
    if type(token) is Tensor:
        # A backend that traces no further runs this function with the real tensors.
        arguments = None if inputs is None else (tuple(inputs), dict[str, Any]())
        tensors = list(zip(suffixes, values, strict=True))
        _observe_eagerly(probe_of(token), label, tensors, arguments)
        return
    if _is_recomputed(compiled_during):
        return
    if transform := torch_internals.active_transform():
        _ops.skip(token, label, transform)
        return
    mark = next(_marks)
    _ops.observe(token, label, suffixes, [torch_internals.local_tensor(x) for x in values], mark)
    for suffix, value in zip(suffixes, values, strict=True):
        if wants_gradients and value.requires_grad and torch.is_grad_enabled():
            deliver = functools.partial(_deliver_in_graph, token, label, suffix, mark)
            gradients.hook_result(value, deliver, inputs, traced=True)


def _deliver_in_graph(
    token: Tensor, label: str, suffix: str, mark: int, gradient: Tensor | None
) -> None:
    if gradient is not None:
        _ops.observe_gradient(token, label, suffix, torch_internals.local_tensor(gradient), mark)


def _cross_in_graph(token: Tensor, compiled_during: int) -> None:
    if type(token) is Tensor:
        _run_cross(token)
    elif not (_is_recomputed(compiled_during) or torch_internals.active_transform()):
        _ops.cross(token)


def _run_observe(
    token: Tensor, label: str, suffixes: list[str], values: list[Tensor], mark: int
) -> None:
    _observe_eagerly(probe_of(token), label, list(zip(suffixes, values, strict=True)), None, mark)


def _run_gradient(token: Tensor, label: str, suffix: str, gradient: Tensor, mark: int) -> None:
    if (probe := probe_of(token)) and probe.listener:
        name = probe.name + label
        probe.listener.observe_compiled_gradient(name, probe.side, suffix, gradient, mark)


def _run_cross(token: Tensor) -> None:
    if (probe := probe_of(token)) and probe.listener:
        probe.listener.cross(probe.name, probe.side)


def _run_skip(token: Tensor, label: str, transform: str) -> None:
    if (probe := probe_of(token)) and probe.listener:
        probe.listener.skip(probe.name + label, transform)


_OPS: dict[str, tuple[str, Callable[..., None]]] = {
    "observe": (", str label, str[] suffixes, Tensor[] values, int mark", _run_observe),
    "observe_gradient": (", str label, str suffix, Tensor gradient, int mark", _run_gradient),
    "cross": ("", _run_cross),
    "skip": (", str label, str transform", _run_skip),
}


@functools.cache
def prepare() -> None:
    """Call before the first hook goes on."""
    compiler.when_compiler_loads(_register)


def _register() -> None:
    global _call_eagerly  # noqa: PLW0603
    _call_eagerly = torch.compiler.disable(
        _call,
        reason="pyhookext cannot compile keep_graph=True, reads of a capture, or a monitor's step. "
        "Read and step outside the compiled function, or drop fullgraph=True.",
    )
    # The bodies are Python, which the replay of a CUDA graph would leave out.
    tags = (torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout)
    for name, (parameters, body) in _OPS.items():
        _library.define(f"{name}(Tensor token{parameters}) -> ()", tags=tags)
        compiler.never_compile_alone(body)
        _library.impl(name, body, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"pyhookext::{name}", lambda *arguments: None, lib=_library)
        compiler.keep_out_of_cuda_graphs(f"pyhookext::{name}")
        compiler.keep_in_order(getattr(_ops, name).default)
    for function in (_observe_in_graph, _cross_in_graph):
        torch.compiler.allow_in_graph(function)
        torch.fx.node.has_side_effect(function)
    torch.compiler.assume_constant_result(_backward_pass)
    compiler.guard_on_hooks()
