"""Waits for a module that somebody else may import."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def after_import(name: str, callback: Callable[[], None]) -> Callable[[], None]:
    """Call back now if the module has been imported, or else as soon as it is.

    The result ends the wait.
    """
    finder = _AfterImport(name, callback)
    if name in sys.modules:
        # Another thread may be halfway through it.
        importlib.import_module(name)
        callback()
    else:
        sys.meta_path.insert(0, finder)
    return finder.remove


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback, self._searching = name, callback, False

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_call_back(module: Any) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self.remove()
                self._callback()

        spec.loader.exec_module = execute_then_call_back
        return spec  # type: ignore[no-any-return]
