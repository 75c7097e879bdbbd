"""Copies of tensors from one run, for a later one. What exceeds the budget waits on disk."""

import tempfile
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor

from pyhookext.errors import UnsupportedError


class TensorCache:
    def __init__(self, max_bytes: int) -> None:
        self.spilled_bytes = 0
        self._room, self._files = max_bytes, 0
        self._items: dict[Hashable, Tensor | Path] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def get(self, name: Hashable) -> Tensor | None:
        return self[name] if name in self._items else None

    def __getitem__(self, name: Hashable) -> Tensor:
        item = self._items[name]
        return item if isinstance(item, Tensor) else torch.load(item, weights_only=True)

    def put(self, name: Hashable, tensor: Tensor, *, copy: bool = True) -> None:
        self.discard(name)
        tensor = tensor.as_subclass(Tensor)
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            self._items[name] = tensor.clone() if copy else tensor
            return
        try:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="pyhookext-compare-")
            path = Path(self._folder.name, str(self._files))
            # A view would be saved with all of its base.
            torch.save(
                tensor.to("cpu", copy=tensor.nbytes < tensor.untyped_storage().nbytes()), path
            )
        except (OSError, RuntimeError) as error:
            raise UnsupportedError(
                f"The activations exceed max_bytes, and the rest could not be written to "
                f"{tempfile.gettempdir()} ({error}). Use a smaller input, raise max_bytes, or set "
                "TMPDIR to a folder with room."
            ) from error
        self._items[name] = path
        self._files += 1
        self.spilled_bytes += tensor.nbytes

    def discard(self, name: Hashable) -> None:
        item = self._items.pop(name, None)
        if isinstance(item, Tensor):
            self._room += item.nbytes
        elif item is not None:
            item.unlink()

    def close(self) -> None:
        self._items.clear()
        if self._folder:
            self._folder.cleanup()
