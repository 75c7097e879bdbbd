"""Tensor hooks that report the right gradient once, also for views and leaves.

Module backward hooks are no option: they wrap the outputs, which breaks in-place ops.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from pyhookext import torch_internals
from pyhookext.hooks.probe import Arguments
from pyhookext.hooks.tensors import memory_order, tensors_in
from pyhookext.torch_internals.hook_tables import set_gradient_hook

Deliver = Callable[[Tensor], None]


class LeafHooks:
    """A leaf outlives the graph, so its hooks must be taken off again."""

    def __init__(self) -> None:
        # The leaf keeps its hook alive, and the entry goes with it.
        self._hooks: weakref.WeakValueDictionary[Hashable, _LeafHook]
        self._hooks = weakref.WeakValueDictionary()

    def add(self, key: Hashable, leaf: Tensor, deliver: Deliver) -> None:
        hook = self._hooks.get((key, id(leaf)))
        if hook is None:
            hook = self._hooks[key, id(leaf)] = _LeafHook(leaf)
        hook.expect(leaf, deliver)

    def remove_all(self) -> None:
        for hook in list(self._hooks.values()):
            hook.handle.remove()


class _LeafHook:
    """Each forward call is owed a backward pass. Any further one is of an unrelated graph."""

    def __init__(self, leaf: Tensor) -> None:
        self._owed = 0
        self._versioned: Tensor | None = None
        self._version_at_backward: int | None = None
        self.handle: RemovableHandle = leaf.register_hook(unserializable_hook(self))

    def expect(self, leaf: Tensor, deliver: Deliver) -> None:
        self._expire()
        if self._owed and self._versioned is None and type(leaf) in (Tensor, nn.Parameter):
            self._versioned = _sharing_version(leaf)
        self._deliver, self._version_at_backward = deliver, None
        self._owed += 1

    def __call__(self, gradient: Tensor) -> None:
        self._expire()
        if self._owed:
            self._owed -= not torch_internals.backward_keeps_graph()
            self._version_at_backward = self._version()
            self._deliver(gradient)

    def _expire(self) -> None:
        """One backward pass may serve several calls. An update of the leaf shows that it has."""
        if self._version_at_backward not in (None, self._version()):
            self._owed = 0

    def _version(self) -> int | None:
        return None if self._versioned is None else torch_internals.version(self._versioned)


def hook_result(
    tensor: Tensor,
    key: Hashable,
    deliver: Deliver,
    arguments: Arguments | None,
    traced: bool = False,
) -> bool:
    """Hook a tensor that is no leaf, and say whether an in-place op could yet hide its gradient.

    It replaces an earlier hook with this `key`. `arguments` are those of the layer that returned
    the tensor, if one did. A `traced` tensor has no memory.
    """
    base = torch_internals.view_base(tensor)
    if base is None or tensor.is_nested or not (traced or type(tensor) is Tensor):
        set_gradient_hook(tensor, key, deliver)
        return False
    if arguments is None:
        owns_base = _is_linear_result(tensor, base)
    else:
        owns_base = _is_new(base, tensors_in(*arguments))
    versioned = tensor if traced else _sharing_version(tensor)
    _hook_view(tensor, base if owns_base else None, versioned, key, deliver, traced)
    return True


def _hook_view(
    view: Tensor,
    own_base: Tensor | None,
    versioned: Tensor,
    key: Hashable,
    deliver: Deliver,
    traced: bool,
) -> None:
    """An in-place op on a view cuts it out of the graph, and sends the gradient to its base.

    Where the view spans a base that nothing else uses, the base's gradient is the view's. Otherwise
    nothing is delivered, since the view's own hook would see only the uses before the op.
    """
    original = torch_internals.version(versioned)

    def from_view(gradient: Tensor) -> None:
        if torch_internals.version(versioned) == original:
            deliver(gradient)

    set_gradient_hook(view, key, from_view)
    if own_base is None or own_base.grad_fn is None or not _spans(view, own_base):
        return
    base_layout, view_layout = (own_base.shape, own_base.stride()), (view.shape, view.stride())
    hidden = contextlib.nullcontext if traced else torch_internals.without_dispatch_modes

    def from_base(gradient: Tensor | None) -> None:
        if gradient is not None and torch_internals.version(versioned) != original:
            with torch.no_grad(), hidden():
                if gradient.stride() != base_layout[1]:
                    gradient = gradient.new_empty_strided(*base_layout).copy_(gradient)
                deliver(gradient.as_strided(*view_layout))

    set_gradient_hook(own_base, (key, "base"), from_base)


def _sharing_version(tensor: Tensor) -> Tensor:
    """An empty tensor that in-place ops on `tensor` count in, and that keeps nothing alive."""
    alias = tensor.detach()
    alias.data = alias.new_empty(0)
    return alias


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
