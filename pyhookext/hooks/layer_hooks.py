"""Keeps an attachment's hooks on whichever modules bear the chosen names."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from pyhookext.hooks.layer_kinds import is_never_called
from pyhookext.hooks.module_hooks import (
    ArgumentsHook,
    EnterHook,
    InputHook,
    LeaveHook,
    ModuleHook,
    OutputHook,
)
from pyhookext.hooks.module_tree import ModuleTree
from pyhookext.hooks.probe import Listener
from pyhookext.hooks.selection import SCRIPTED, Named, Selection, ancestors, is_scripted
from pyhookext.hooks.sites import Sites
from pyhookext.torch_internals import child_table, hook_tables
from pyhookext.wrappers import join, named_layers

_GONE = "it was taken out of the model, or renamed, after the observer was attached."
_LATE = (
    "It was put into the model without an assignment, which pyhookext would have seen at once, so "
    "its calls until now were missed."
)
_HOOK_OF_SIDE: dict[str, type[ModuleHook]] = {
    each.side: each for each in (InputHook, ArgumentsHook, OutputHook)
}

# The hooks of one name, each with its handle.
Saved = dict[str, list[tuple[ModuleHook, RemovableHandle]]]


class _Installed(NamedTuple):
    # Weak, since the hook refers to the attachment.
    hook: weakref.ref[ModuleHook]
    handle: RemovableHandle


class LayerHooks:
    """A name stays chosen once it is. New modules that match the selection are added."""

    def __init__(
        self, listener: Listener, selection: Selection, sites: Sites, sides: Iterable[str]
    ) -> None:
        self.listener, self._selection, self._sites = weakref.ref(listener), selection, sites
        self._layer_kinds = [_HOOK_OF_SIDE[side] for side in sides]
        self._routed = listener.routed
        self._tree = ModuleTree({})
        self._installed: dict[str, list[_Installed]] = {}
        self._lock = threading.RLock()

    def attach(self, named: Named) -> None:
        with self._lock:
            self._update_all(named)

    def follow(self, *, in_time: bool = False, name: str | None = None) -> None:
        """Catch up with the model, or only if `name` has moved. `in_time`: no call was missed."""
        tree = self._tree
        if not (tree.has_changed() if name is None else tree.has_moved(name)):
            return
        with self._lock:
            model = self._tree.named.get("")
            if model is None or not self._tree.has_changed():
                return
            late, lost = self._update_all(dict(named_layers(model)))
        self._announce([] if in_time else late, lost)

    def child_assigned(self, parent: nn.Module, attribute: str, child: nn.Module | None) -> None:
        """Torch is about to set a child. Only that part is visited: PEFT sets thousands."""
        if not (names := self._tree.names_of(parent)):
            return

        def part(module: nn.Module | None) -> Named:
            paths = [join(name, attribute) for name in names]
            return {} if module is None else dict(x for p in paths for x in named_layers(module, p))

        with self._lock:
            if not self._tree.names_of(parent):
                return  # Another thread has closed it meanwhile.
            before, after = part(child_table(parent).get(attribute)), part(child)
            _, lost = self._update(after, before)
            self._tree.replace(before, after)
        self._announce([], lost)

    def detach(self) -> None:
        with self._lock:
            for name in list(self._installed):
                self._unhook(name)
            if (model := self._tree.named.get("")) is not None:
                self._remove_copies(model.modules())
            self._tree = ModuleTree({})

    def save(self) -> tuple[Selection, Named, Saved]:
        """For a copy of the attachment. The copied modules leave our hooks out."""
        hooks = {
            name: [(hook, x.handle) for x in installed if (hook := x.hook())]
            for name, installed in self._installed.items()
        }
        return self._selection, dict(self._tree.named), hooks

    def restore(self, named: Named, hooks: Saved) -> None:
        """The modules may be half built, so only their tables of hooks can be used."""
        self._tree = ModuleTree(named)
        for name, pairs in hooks.items():
            for hook, handle in pairs:
                self._install(name, hook, handle)

    def _update_all(self, named: Named) -> tuple[list[str], list[str]]:
        result = self._update(named, list(self._installed))
        # Last, because another replica goes on without waiting once it sees no change.
        tree = ModuleTree(named)
        tree.note_layout()
        self._tree = tree
        return result

    def _update(self, named: Named, before: Iterable[str]) -> tuple[list[str], list[str]]:
        """Hook `named` in place of `before`. Returns the layers newly hooked, and those lost."""
        gone = [name for name in before if name not in named and name in self._installed]
        moved = [name for name, x in named.items() if self._tree.named.get(name) is not x]
        carried_over = self._remove_copies(named[name] for name in moved)
        for name in (*gone, *moved):
            self._unhook(name)

        chosen = self._choose(named)
        unseen = [x for x in chosen if x not in self._installed and x not in carried_over]
        self._sites.update(named, chosen)
        outer = ancestors(named, chosen) if self._routed else {}
        for name, module in named.items():
            kinds = self._layer_kinds if name in chosen else []
            self._hook(name, module, [*kinds, LeaveHook, EnterHook] if name in outer else kinds)

        lost = {name: _GONE for name in gone if name in self._sites.kinds}
        lost |= {name: f"it {SCRIPTED}" for name in chosen if is_scripted(chosen[name])}
        for name, reason in lost.items():
            self._sites.lose(name, reason)
        new = [x for x in unseen if x in self._installed and not is_never_called(chosen[x])]
        return new, list(lost)

    def _choose(self, named: Named) -> Named:
        """The names chosen earlier, and the matches whose module has no such name."""
        known = self._sites.kinds
        taken = {id(module) for name, module in named.items() if name in known}
        new = {
            name
            for name, module in self._selection.among(named).items()
            if id(module) not in taken and not self._observes(module)
        }
        return {name: module for name, module in named.items() if name in known or name in new}

    def _hook(self, name: str, module: nn.Module, kinds: list[type[ModuleHook]]) -> None:
        if kinds == [type(each.hook()) for each in self._installed.get(name, ())]:
            return
        self._unhook(name)
        for kind in () if is_scripted(module) else kinds:
            self._install(name, kind(name), kind.slot(module))

    def _install(self, name: str, hook: ModuleHook, handle: RemovableHandle) -> None:
        hook.listener = self.listener()
        # Noted first, so that an interrupt leaves no hook that `detach` would miss.
        self._installed.setdefault(name, []).append(_Installed(weakref.ref(hook), handle))
        if hook_tables.hook_behind(handle) is not hook:
            hook_tables.install(handle, hook, first=isinstance(hook, EnterHook | ArgumentsHook))

    def _unhook(self, name: str) -> None:
        for reference, handle in reversed(self._installed.get(name, ())):
            hook = reference()
            hook_tables.uninstall(handle, hook)
            if hook:
                # Silences any copy of it, wherever that is.
                hook.listener = None
        self._installed.pop(name, None)

    def _observes(self, module: nn.Module) -> bool:
        hooks = [x for x in hook_tables.hooks_of(module) if type(x) in self._layer_kinds]
        return any(hook.listener is self.listener() for hook in hooks)

    def _remove_copies(self, modules: Iterable[nn.Module]) -> set[str]:
        """Quantisation and fusing carry hooks over to the new layer. Returns their names."""

        def is_ours_or_silenced(hook: Any) -> bool:
            return isinstance(hook, ModuleHook) and hook.listener in (self.listener(), None)

        removed = (hook_tables.remove_copies(module, is_ours_or_silenced) for module in modules)
        return {hook.name for hooks in removed for hook in hooks}

    def _announce(self, late: list[str], lost: list[str]) -> None:
        for name in lost:
            reason = self._sites.reason((name, "output"), [], "")
            self._sites.announce(f"pyhookext cannot go on observing {name!r}:", reason)
        if late:
            self._sites.announce(f"pyhookext has only now found the layer {late[0]!r}.", _LATE)
