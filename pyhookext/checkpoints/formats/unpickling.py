"""Reads a pickle without running it.

Every name that a pickle asks for becomes a `Placeholder`, so nothing callable is ever on the
stack. A "call" looks the name up in a table of our own builders, or makes another placeholder.
This extends Python's own unpickler rather than the one in C, which allocates whatever a damaged
length or memo index asks for, and lets a pickle set attributes on anything.
"""

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import FormatError
from pyhookext.checkpoints.formats import tensors
from pyhookext.checkpoints.formats.destination import MARK
from pyhookext.checkpoints.formats.streams import Stream
from pyhookext.checkpoints.placeholders import Placeholder
from pyhookext.torch_internals.serialization import METADATA

_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def _key(key: Any) -> Any:
    """Hashing a deep tuple overflows the C stack, and one that shares its parts never ends."""
    if isinstance(key, tuple):
        parts = [key]
        for part in parts:
            if isinstance(part, tuple):
                parts += part
                limits.check(len(parts), limits.PARTS_IN_A_KEY, "parts in a key")
    return key


def _pairs(items: Any = ()) -> Iterable[tuple[Any, Any]]:
    return ((_key(k), v) for k, v in (items.items() if isinstance(items, dict) else items))


def _bytes(text: str | bytes = b"", *_: Any) -> bytes:
    return text.encode("latin1") if isinstance(text, str) else b"" + text


def _reconstruct(kind: Placeholder, base: Any, value: Any) -> Placeholder:
    entries, members = (value if isinstance(value, each) else each() for each in (dict, list))
    return Placeholder(kind.type_name, (), None, entries, members)  # type: ignore[arg-type]


_BUILDERS: dict[str, Callable[..., Any]] = {
    **tensors.BUILDERS,
    "collections.OrderedDict": lambda *items: OrderedDict(_pairs(*items)),
    "collections.defaultdict": lambda *_: {},
    "collections.Counter": lambda *items: Counter(dict(_pairs(*items))),
    "builtins.dict": lambda *items: dict(_pairs(*items)),
    "builtins.set": lambda items=(): set(map(_key, items)),
    "builtins.frozenset": lambda items=(): frozenset(map(_key, items)),
    "builtins.complex": complex,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *parts: bytearray(_bytes(*parts)),
    "_codecs.encode": _bytes,
    "copyreg._reconstructor": _reconstruct,
}


class Unpickler(pickle._Unpickler):
    """`resolve` gives what a persistent id stands for; `embedded` reads a file inside this one."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    metastack: list[list[Any]]
    pop_mark: Callable[[], list[Any]]
    read: Callable[[int], bytes]

    def __init__(
        self,
        stream: Stream,
        resolve: Callable[[Any], Any] | None = None,
        embedded: Callable[[bytes], Any] | None = None,
    ) -> None:
        self._file = stream.quick()
        # Python 2 kept NumPy's bytes in strings, which only latin1 gives back unchanged.
        super().__init__(self._file, encoding="latin1")
        self._stream, self._resolve, self._embedded = stream, resolve, embedded
        self._ids = self._named_tensors = self._copied = 0

    def load(self) -> Any:
        try:
            result = super().load()
        except (EOFError, struct.error):
            raise EOFError("a pickle in it ends too soon") from None
        self._stream.seek(self._file.tell())
        return result

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype | torch.qscheme):
            return vars(torch)[name]
        return Placeholder(f"{_PYTHON_2_MODULES.get(module, module)}.{name}")

    def get_extension(self, code: int) -> None:
        self.stack.append(Placeholder(f"extension {code}"))

    def persistent_load(self, saved_id: Any) -> Any:
        if self._resolve is None:
            raise FormatError("Its tensors are kept outside it. Pass the archive that it is from.")
        self._ids += 1
        limits.check(self._ids, limits.TENSORS_IN_A_FILE, "tensors")
        return self._resolve(saved_id)

    def _call(self, function: Any, arguments: Any) -> Any:
        if not isinstance(function, Placeholder) or not isinstance(arguments, tuple):
            raise ValueError("it calls something that is no class or function")
        name = function.type_name
        if name.startswith("torch._tensor._rebuild_from_type"):
            # A subclass of Tensor, or a tensor with attributes: the data alone is kept.
            return self._call(arguments[0], arguments[2])
        if name == "torch.storage._load_from_bytes" and self._embedded:
            self._spend(arguments)
            return self._embedded(_bytes(*arguments))
        if name in _BUILDERS and function.arguments is None:
            self._spend(arguments)
            return _BUILDERS[name](*arguments)
        return Placeholder(name, arguments)

    def _spend(self, arguments: tuple[Any, ...]) -> None:
        """A builder copies its argument, which a pickle can hand over again and again."""
        if arguments and isinstance(arguments[0], str | bytes | list | tuple | dict | set):
            self._copied += len(arguments[0])
            limits.check(self._copied, 2**20 + 8 * len(self._stream.data), "copied items")

    def _fill(self, target: Any, items: list[Any]) -> None:
        entries = target.entries if isinstance(target, Placeholder) else target
        if not isinstance(entries, dict):
            raise ValueError("it sets a key on something that is no dict")
        for key, value in zip(items[::2], items[1::2], strict=True):
            entries[key if type(key) is str else _key(key)] = value
        self._named_tensors += list(map(type, items)).count(Tensor)
        limits.check(self._named_tensors, limits.TENSORS_IN_A_FILE, "tensors")

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        list.extend(target.members if isinstance(target, Placeholder) else target, items)

    def _instantiate(self, kind: Any, arguments: list[Any]) -> None:
        self.stack.append(self._call(kind, tuple(arguments)))

    def load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def load_newobj_ex(self) -> None:
        self.stack.pop()
        self.load_reduce()

    def load_build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Placeholder):
            target.state = state
        elif isinstance(target, OrderedDict) and isinstance(state, dict):
            vars(target).update({name: state[name] for name in (METADATA, MARK) if name in state})

    def load_setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._fill(self.stack[-1], [key, value])

    def load_setitems(self) -> None:
        items = self.pop_mark()
        self._fill(self.stack[-1], items)

    def load_dict(self) -> None:
        items = self.pop_mark()
        self.stack.append({})
        self._fill(self.stack[-1], items)

    def load_append(self) -> None:
        self._extend([self.stack.pop()])

    def load_appends(self) -> None:
        self._extend(self.pop_mark())

    def load_additems(self) -> None:
        items = self.pop_mark()
        set.update(self.stack[-1], map(_key, items))

    def load_frozenset(self) -> None:
        items = self.pop_mark()
        self.stack.append(frozenset(map(_key, items)))

    def load_bytearray8(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch[pickle.REDUCE[0]] = dispatch[pickle.NEWOBJ[0]] = load_reduce
    dispatch[pickle.NEWOBJ_EX[0]] = load_newobj_ex
    dispatch[pickle.BUILD[0]] = load_build
    dispatch[pickle.SETITEM[0]] = load_setitem
    dispatch[pickle.SETITEMS[0]] = load_setitems
    dispatch[pickle.DICT[0]] = load_dict
    dispatch[pickle.APPEND[0]] = load_append
    dispatch[pickle.APPENDS[0]] = load_appends
    dispatch[pickle.ADDITEMS[0]] = load_additems
    dispatch[pickle.FROZENSET[0]] = load_frozenset
    dispatch[pickle.BYTEARRAY8[0]] = load_bytearray8
    # Only an out-of-band buffer is ever marked so, and a file has none.
    dispatch[pickle.READONLY_BUFFER[0]] = lambda self: None
