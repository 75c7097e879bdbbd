"""The dictionaries in which modules and tensors keep their hooks.

Our module hooks have negative keys, the first that is free. That tells them from torch's running
numbers when a module is copied. Compiled code guards on a hook's key too, and with running numbers
it would be compiled again for every block, and for every new observer.
"""

import functools
import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_lock = threading.RLock()
_can_register_table = hasattr(getattr(torch._C, "_FunctionBase", None), "_register_hook_dict")


def pre_hook_slot(module: nn.Module, *, with_kwargs: bool) -> RemovableHandle:
    flags = [module._forward_pre_hooks_with_kwargs] if with_kwargs else []
    return RemovableHandle(module._forward_pre_hooks, extra_dict=flags)


def post_hook_slot(module: nn.Module, *, with_kwargs: bool, always: bool) -> RemovableHandle:
    flags = [module._forward_hooks_with_kwargs] if with_kwargs else []
    flags += [module._forward_hooks_always_called] if always else []
    return RemovableHandle(module._forward_hooks, extra_dict=flags)


def install(slot: RemovableHandle, hook: Any, *, first: bool) -> None:
    """Put `hook` into the tables of `slot`, which then becomes its handle."""
    table, *flags = _tables(slot)
    with _lock:
        slot.id = next(key for key in itertools.count(-1, -1) if key not in table)
        for each in (table, *flags):
            # pickle and deepcopy both ask the instance for this method, not its class.
            each.__reduce_ex__ = functools.partial(_reduce_without_ours, weakref.ref(each))
        # The flags come first, since another thread may be calling the module.
        for each in flags:
            each[slot.id] = True
        table[slot.id] = hook
        if first:
            _move_to_end(table, [key for key in list(table) if key != slot.id])


def _move_to_end(table: Any, keys: list[int]) -> None:
    """After `OrderedDict.move_to_end`, the compiler of torch 2.10 guards on the wrong entries.

    No Python code runs in between, so another thread never finds a hook missing.
    """
    table.update(zip(keys, map(table.pop, keys), strict=True))


def uninstall(handle: RemovableHandle, hook: Any) -> None:
    with _lock:
        # Somebody may have cleared the table, and another hook of ours taken the key.
        if hook_behind(handle) in (hook, None):
            handle.remove()
        for each in _tables(handle):
            if each is not None and not any(map(_is_ours, list(each))):
                vars(each).pop("__reduce_ex__", None)


def hook_behind(handle: RemovableHandle) -> Any:
    """The hook that `handle` would remove, or None."""
    return (handle.hooks_dict_ref() or {}).get(handle.id)


def hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def remove_copies(module: nn.Module, is_copy: Callable[[Any], bool]) -> list[Any]:
    """Remove and return hooks that somebody else registered, as quantisation does with ours."""
    return [
        table.pop(key)
        for table in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in list(table.items())
        if not _is_ours(key) and is_copy(hook)
    ]


def set_gradient_hook(tensor: Tensor, key: Hashable, hook: Callable[[Tensor], None]) -> None:
    """`register_hook` for a tensor that is no leaf. It replaces an earlier hook with this key."""
    hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
    table: Any = tensor._backward_hooks if type(tensor) is Tensor else None
    if type(tensor) is not Tensor or not _can_register_table:
        handle = tensor.register_hook(hook)
        table = handle.hooks_dict_ref()
        del table[handle.id]
    elif table is None:
        # What register_hook does, without the handle, which is half of its cost.
        table = tensor._backward_hooks = OrderedDict()
        tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    cast("dict[Hashable, Any]", table)[key] = hook


def _tables(handle: RemovableHandle) -> list[Any]:
    return [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]


def _is_ours(key: Any) -> bool:
    return isinstance(key, int) and key < 0


def _reduce_without_ours(table: "weakref.ref[Any]", protocol: int) -> tuple[Any, ...]:
    items = [(key, hook) for key, hook in list((table() or {}).items()) if not _is_ours(key)]
    return OrderedDict, (), None, None, iter(items)
