"""Pairs the gradients that a compiled backward pass delivers with their forward calls.

The forward op leaves a note on the graph's autograd node, where the backward op finds it.
"""

from collections.abc import Hashable
from typing import Any

from pyhookext import torch_internals
from pyhookext.hooks.passes import UNROUTED, Call
from pyhookext.torch_internals.compiler import is_compiled_node

_METADATA_KEY = "pyhookext.compiled_calls"


def note(key: Hashable, call: Call | None) -> None:
    """None says that the graph's own gradient is not wanted."""
    if call is UNROUTED or not torch_internals.in_function_forward():
        return
    node = next(torch_internals.function_nodes(), None)
    if is_compiled_node(node):
        node.metadata.setdefault(_METADATA_KEY, {})[key] = call  # type: ignore[union-attr]


def noted(key: Hashable) -> Call | None:
    node: Any = torch_internals.running_backward_node()
    calls: dict[Hashable, Call | None] = node.metadata.get(_METADATA_KEY, {}) if node else {}
    return calls.get(key, UNROUTED)
