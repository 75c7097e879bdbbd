"""Pairs a checkpoint's second forward with its first.

A reentrant checkpoint builds its graph only the second time, so that is when gradient hooks must
go on. The first time leaves its calls on the checkpoint's own autograd node, to be found again.
The other kinds run backward through the first graph, which has its hooks already.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from pyhookext import torch_internals
from pyhookext.hooks.passes import Call
from pyhookext.torch_internals.call_stack import function_nodes
from pyhookext.torch_internals.compiler import is_compiled_node

_CALLS, _VALUES = "pyhookext.calls", "pyhookext.values"


def _checkpoint_node() -> Any:
    """The outermost custom Function that is running its forward, which may be a checkpoint."""
    if not torch_internals.in_function_forward():
        return None
    nodes = [node for node in function_nodes() if not is_compiled_node(node)]
    return nodes[-1] if nodes else None


def graph_comes_later() -> bool:
    """Whether this forward runs without gradients, inside something that has them."""
    node = _checkpoint_node()
    return node is not None and any(edge is not None for edge, _ in node.next_functions)


def remember(key: Hashable, call: Call) -> None:
    """Keep `call` if this forward is going to be run again with gradients."""
    if (node := _checkpoint_node()) is not None:
        node.metadata.setdefault(_CALLS, {}).setdefault(key, []).append(call)


def recall(key: Hashable) -> Call | None:
    """The call that is being recomputed, or None if it needs no gradient hook."""
    node: Any = torch_internals.running_backward_node()
    calls: list[Call] | None = node and node.metadata.get(_CALLS, {}).get(key)
    if not calls:
        return None
    # Rotated and not used up, because `retain_graph` lets a node run again.
    calls.append(calls.pop(0))
    return calls[-1]


def keep_value(key: Hashable, value: Tensor) -> None:
    """For the rest of this recomputation to read."""
    kept_values(key).append(value)


def kept_values(key: Hashable) -> list[Tensor]:
    node = torch_internals.running_backward_node()
    if node is None:
        return []
    this_time = torch_internals.backward_pass_id()
    if node.metadata.get(_VALUES, (None,))[0] != this_time:
        node.metadata[_VALUES] = this_time, {}
    values: list[Tensor] = node.metadata[_VALUES][1].setdefault(key, [])
    return values
