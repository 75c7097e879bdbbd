"""Tensor hooks that report the right gradient once, also for views and leaves.

Module backward hooks are no option: they wrap the outputs, which breaks in-place ops.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from pyhookext import torch_internals

Deliver = Callable[[Tensor], None]


class LeafHooks:
    """A leaf outlives the graph, so its hooks must be taken off again."""

    def __init__(self) -> None:
        # The leaf keeps its hook alive, and the entry goes with it.
        self._hooks: weakref.WeakValueDictionary[Hashable, _LeafHook]
        self._hooks = weakref.WeakValueDictionary()

    def add(self, key: Hashable, leaf: Tensor, deliver: Deliver) -> None:
        if earlier := self._hooks.get((key, id(leaf))):
            earlier.handle.remove()
        self._hooks[key, id(leaf)] = _LeafHook(leaf, deliver)

    def remove_all(self) -> None:
        for hook in list(self._hooks.values()):
            hook.handle.remove()


class _LeafHook:
    def __init__(self, leaf: Tensor, deliver: Deliver) -> None:
        self._deliver = deliver
        self._spent = False
        self.handle: RemovableHandle = leaf.register_hook(unserializable_hook(self))

    def __call__(self, gradient: Tensor) -> None:
        if not self._spent:
            # Any later gradient belongs to a graph that the layer had no part in.
            self._spent = not torch_internals.backward_keeps_graph()
            self._deliver(gradient)


def hook_view(view: Tensor, base: Tensor, deliver: Deliver, *, owns_base: bool) -> None:
    """Hook a view, which an in-place op may yet cut out of the graph.

    Such an op sends the gradient to the base. Where the view spans a base that nothing else uses,
    the base's gradient is the view's. Otherwise nothing is delivered, since the view's own hook
    would see only the uses that came before the op.
    """
    # Shares the view's version counter, without keeping its memory.
    witness = view.detach()
    witness.data = witness.new_empty(0)
    original = torch_internals.version(witness)

    def from_view(gradient: Tensor) -> None:
        if torch_internals.version(witness) == original:
            deliver(gradient)

    view.register_hook(unserializable_hook(from_view))
    if not owns_base or base.grad_fn is None or not _spans(view, base):
        return
    base_layout, view_layout = (base.shape, base.stride()), (view.shape, view.stride())

    def from_base(gradient: Tensor | None) -> None:
        if gradient is not None and torch_internals.version(witness) != original:
            with torch.no_grad(), torch_internals.without_dispatch_modes():
                if gradient.stride() != base_layout[1]:
                    gradient = gradient.new_empty_strided(*base_layout).copy_(gradient)
                deliver(gradient.as_strided(*view_layout))

    base.register_hook(unserializable_hook(from_base))


def is_made_by_layer(base: Tensor, inputs: Iterable[Tensor]) -> bool:
    return not any(each is base or torch_internals.view_base(each) is base for each in inputs)


def is_linear_result(view: Tensor, base: Tensor) -> bool:
    """Whether `view` is how `linear` restores the batch dimensions, around a base nobody sees."""
    node, base_node = view.grad_fn, base.grad_fn
    return (
        node is not None
        and base_node is not None
        and base_node.name() == "AddmmBackward0"
        and node.name() == "ViewBackward0"
        and node.next_functions[0][0] is base_node
    )


def _spans(view: Tensor, base: Tensor) -> bool:
    same_memory = view.numel() == base.numel() and view.storage_offset() == base.storage_offset()
    return same_memory and view.dtype == base.dtype and _is_dense(view) and _is_dense(base)


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1]).is_contiguous()
