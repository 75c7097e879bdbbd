"""Pairs the gradients that a compiled backward pass delivers with their forward calls.

The forward op leaves a note on the graph's autograd node, where the backward op finds it.
"""

from collections.abc import Hashable
from typing import Any

from pyhookext import torch_internals
from pyhookext.hooks.passes import UNROUTED, Call
from pyhookext.torch_internals.compiler import is_compiled_node

_METADATA_KEY = "pyhookext.compiled_calls"


def note(key: Hashable, call: Call | None) -> bool:
    """None says that the graph's own gradient is not wanted. Returns whether it has a backward."""
    node: Any = torch_internals.in_function_forward() and next(torch_internals.function_nodes(), 0)
    if not is_compiled_node(node):
        return False
    node.metadata.setdefault(_METADATA_KEY, {})[key] = call
    return True


def noted(key: Hashable) -> Call | None:
    """The usual call of an unrouted sink needs no note."""
    node: Any = torch_internals.running_backward_node()
    calls: dict[Hashable, Call | None] = node.metadata.get(_METADATA_KEY, {}) if node else {}
    return calls.get(key, UNROUTED)
