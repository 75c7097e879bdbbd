"""A model's modules by name, held weakly, with a quick test of whether any was replaced."""

import weakref
from itertools import chain

from torch import nn

from pyhookext.hooks.selection import Named
from pyhookext.torch_internals import child_table
from pyhookext.wrappers import unwrap


class ModuleTree:
    def __init__(self, named: Named) -> None:
        self.named = weakref.WeakValueDictionary[str, nn.Module]()
        self._names: dict[int, dict[str, None]] = {}
        self._parents: list[weakref.ref[nn.Module]] = []
        self._layout: object = None
        self.replace({}, named)

    def replace(self, before: Named, named: Named) -> None:
        for name in before.keys() - named.keys():
            self.named.pop(name, None)
        self.named.update(named)
        for name, module in named.items():
            self._names.setdefault(id(module), {})[name] = None

    def names_of(self, module: nn.Module) -> list[str]:
        return [x for x in list(self._names.get(id(module), ())) if self.named.get(x) is module]

    def note_layout(self) -> None:
        self._parents = [weakref.ref(x) for x in self.named[""].modules() if child_table(x)]
        self._layout = self._present_layout()

    def has_changed(self) -> bool:
        """Since `note_layout`. It runs in every pass, so its loops over children are in C."""
        return self._layout != self._present_layout()

    def has_moved(self, name: str) -> bool:
        """Whether another module bears this one name. The model's size does not matter."""
        module = self.named.get("")
        for segment in name.split(".") if name else ():
            child = None if module is None else child_table(module).get(segment)
            module = None if child is None else unwrap(child)
        return module is not self.named.get(name)

    def _present_layout(self) -> object:
        tables = [child_table(x) for parent in self._parents if (x := parent()) is not None]
        children = chain.from_iterable(map(dict.values, tables))
        # A new module may get the id of one that died, but `named` has then shrunk.
        return len(self.named), list(chain.from_iterable(tables)), list(map(id, children))
