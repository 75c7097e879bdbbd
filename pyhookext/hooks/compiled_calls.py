"""Pairs the gradients that a compiled backward pass delivers with their forward calls.

The forward op leaves a note on the graph's autograd node, where the backward op finds it.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from pyhookext import torch_internals
from pyhookext.hooks.passes import UNROUTED, Call
from pyhookext.torch_internals.call_stack import function_nodes
from pyhookext.torch_internals.compiler import is_compiled_node

_METADATA_KEY = "pyhookext.compiled_calls"


def expect(key: Hashable, tensor: Tensor, call: Call) -> bool:
    """Returns whether `tensor` came from outside the graph, and so needs a hook of its own.

    The graph knows only its own share of such a tensor's gradient, which is then not wanted.
    """
    if (call is UNROUTED and not tensor.requires_grad) or not torch_internals.in_function_forward():
        return False
    node: Any = next(function_nodes(), None)
    if not is_compiled_node(node):
        return False
    # A history proves nothing: CUDA graphs reuse their outputs, with that of the pass before.
    from_outside = tensor.requires_grad and any(_leads_to(x, tensor) for x in node.next_functions)
    node.metadata.setdefault(_METADATA_KEY, {})[key] = None if from_outside else call
    return from_outside


def expected(key: Hashable) -> Call | None:
    """The usual call of an unrouted sink needs no note."""
    node: Any = torch_internals.running_backward_node()
    calls: dict[Hashable, Call | None] = node.metadata.get(_METADATA_KEY, {}) if node else {}
    return calls.get(key, UNROUTED)


def _leads_to(edge: tuple[Any, int], tensor: Tensor) -> bool:
    if tensor.grad_fn is None:
        return getattr(edge[0], "variable", None) is tensor
    return edge[0] is tensor.grad_fn and edge[1] == tensor.output_nr
