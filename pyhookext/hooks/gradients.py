"""Tensor hooks that report the right gradient once, also for views and leaves.

Module backward hooks are no option: they wrap the outputs, which breaks in-place ops.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from pyhookext import torch_internals
from pyhookext.hooks.tensors import memory_order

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


def hook_result(
    tensor: Tensor, deliver: Deliver, inputs: Iterable[Tensor] | None, *, traced: bool = False
) -> bool:
    """Hook a tensor that is no leaf, and say whether an in-place op could yet hide its gradient.

    `inputs` are those of the layer that returned it, if one did. A `traced` tensor has no memory.
    """
    base = torch_internals.view_base(tensor)
    if base is None or tensor.is_nested or not (traced or type(tensor) is Tensor):
        tensor.register_hook(unserializable_hook(deliver))
        return False
    owns_base = _is_linear_result(tensor, base) if inputs is None else _is_new(base, inputs)
    witness = tensor
    if not traced:
        # Shares the view's version counter, without keeping its memory.
        witness = tensor.detach()
        witness.data = witness.new_empty(0)
    _hook_view(tensor, base if owns_base else None, witness, deliver, traced)
    return True


def _hook_view(
    view: Tensor, own_base: Tensor | None, witness: Tensor, deliver: Deliver, traced: bool
) -> None:
    """An in-place op on a view cuts it out of the graph, and sends the gradient to its base.

    Where the view spans a base that nothing else uses, the base's gradient is the view's. Otherwise
    nothing is delivered, since the view's own hook would see only the uses before the op.
    """
    original = torch_internals.version(witness)

    def from_view(gradient: Tensor) -> None:
        if torch_internals.version(witness) == original:
            deliver(gradient)

    view.register_hook(unserializable_hook(from_view))
    if own_base is None or own_base.grad_fn is None or not _spans(view, own_base):
        return
    base_layout, view_layout = (own_base.shape, own_base.stride()), (view.shape, view.stride())
    hidden = contextlib.nullcontext if traced else torch_internals.without_dispatch_modes

    def from_base(gradient: Tensor | None) -> None:
        if gradient is not None and torch_internals.version(witness) != original:
            with torch.no_grad(), hidden():
                if gradient.stride() != base_layout[1]:
                    gradient = gradient.new_empty_strided(*base_layout).copy_(gradient)
                deliver(gradient.as_strided(*view_layout))

    own_base.register_hook(unserializable_hook(from_base))


def _is_new(base: Tensor, inputs: Iterable[Tensor]) -> bool:
    return not any(each is base or torch_internals.view_base(each) is base for each in inputs)


def _is_linear_result(view: Tensor, base: Tensor) -> bool:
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
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()
