"""Pairs a checkpoint's second forward with its first.

A reentrant checkpoint builds its graph only the second time, so that is when gradient hooks must
go on. The first time leaves its calls on the checkpoint's own autograd node, to be found again.
The other kinds run backward through the first graph, which has its hooks already.
"""

from collections.abc import Hashable
from typing import Any

from pyhookext import torch_internals
from pyhookext.hooks.passes import Call
from pyhookext.torch_internals.compiler import is_compiled_node

_METADATA_KEY = "pyhookext.calls"


def remember(key: Hashable, call: Call) -> None:
    """Keep `call` if this forward is going to be run again with gradients."""
    if torch_internals.in_function_forward():
        nodes = [node for node in torch_internals.function_nodes() if not is_compiled_node(node)]
        if nodes:
            nodes[-1].metadata.setdefault(_METADATA_KEY, {}).setdefault(key, []).append(call)


def recall(key: Hashable) -> Call | None:
    """The call that is being recomputed, or None if it needs no gradient hook."""
    node: Any = torch_internals.running_backward_node()
    calls: list[Call] | None = node and node.metadata.get(_METADATA_KEY, {}).get(key)
    if not calls:
        return None
    # Rotated and not used up, because `retain_graph` lets a node run again.
    calls.append(calls.pop(0))
    return calls[-1]
