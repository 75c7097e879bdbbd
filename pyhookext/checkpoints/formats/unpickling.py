"""Reads a pickle without running it.

Every name that a pickle asks for becomes a `Placeholder`, so nothing callable is ever on the
stack. A "call" looks the name up in a table of our own builders, or makes another placeholder.
This extends Python's own unpickler rather than the one in C, which allocates whatever a damaged
length or memo index asks for, and lets a pickle set attributes on anything.
"""

import pickle
import re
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
from pyhookext.checkpoints.formats.mapped_files import MappedFile
from pyhookext.checkpoints.placeholders import Placeholder
from pyhookext.torch_internals.serialization import METADATA

_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# The end of a storage's id: TUPLE, a memo entry, BINPERSID.
_STORAGE_ID = re.compile(rb"t(?:\x94|q.|r...\0)Q", re.DOTALL)
_LOOK_AHEAD_AFTER, _LOOK_AHEAD_BYTES = 4000, 2**26
_Reader = Callable[[Any], Any] | None


def unpickle(file: MappedFile, resolve: _Reader = None, embedded: _Reader = None) -> Any:
    """`resolve` gives what a persistent id stands for; `embedded` reads a file inside this one."""
    try:
        return _Unpickler(file, resolve, embedded).load()
    except (EOFError, struct.error):
        raise EOFError("a pickle in it ends too soon") from None


def _key(key: Any) -> Any:
    """Hashing a deep tuple overflows the C stack, and one that shares its parts never ends."""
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


def _reconstruct(kind: Placeholder, base: Any, value: Any) -> Any:
    return value if isinstance(value, dict | list) and value else Placeholder(kind.type_name, ())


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


class _Unpickler(pickle._Unpickler):
    stack: list[Any]
    pop_mark: Callable[[], list[Any]]
    read: Callable[[int], bytes]

    def __init__(self, file: MappedFile, resolve: _Reader, embedded: _Reader) -> None:
        # Python 2 kept NumPy's bytes in strings, which only latin1 gives back unchanged.
        super().__init__(file, encoding="latin1")
        self._resolve, self._embedded, self._most_copied = resolve, embedded, 2**20 + 8 * len(file)
        self._file, self._ids, self._named_tensors, self._copied = file, 0, 0, 0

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
        if self._ids == _LOOK_AHEAD_AFTER:
            # Reaching the limit one tensor at a time would take many seconds.
            here = self._file.tell()
            ahead = len(_STORAGE_ID.findall(self._file, here, here + _LOOK_AHEAD_BYTES))
            limits.check(self._ids + ahead, limits.TENSORS_IN_A_FILE, "tensors")
        limits.check(self._ids, limits.TENSORS_IN_A_FILE, "tensors")
        return self._resolve(saved_id)

    def _call(self, function: Any, arguments: Any) -> Any:
        if not isinstance(function, Placeholder) or not isinstance(arguments, tuple):
            raise ValueError("it calls something that is no class or function")
        name = function.type_name
        if name.startswith("torch._tensor._rebuild_from_type"):
            # A subclass of Tensor, or a tensor with attributes: the data alone is kept.
            return self._call(arguments[0], arguments[2])
        builder = (
            self._embedded if name == "torch.storage._load_from_bytes" else _BUILDERS.get(name)
        )
        if builder is None or function.arguments is not None:
            return Placeholder(name, arguments)
        # A builder copies its argument, which a pickle can hand over again and again.
        if arguments and isinstance(arguments[0], str | bytes | list | tuple | dict | set):
            self._copied += len(arguments[0])
            limits.check(self._copied, self._most_copied, "copied items")
        return builder(*arguments)

    def _instantiate(self, kind: Any, arguments: list[Any]) -> None:
        self.stack.append(self._call(kind, tuple(arguments)))

    def _reduce(self, arguments: Any, *_keywords: Any) -> None:
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def _build(self, state: Any) -> None:
        if isinstance(target := self.stack[-1], Placeholder):
            target.state = state
        elif isinstance(target, OrderedDict) and isinstance(state, dict):
            vars(target).update({name: state[name] for name in (METADATA, MARK) if name in state})

    def _set(self, items: list[Any], *, in_new_dict: bool = False) -> None:
        if in_new_dict:
            self.stack.append({})
        entries = target.entries if isinstance(target := self.stack[-1], Placeholder) else target
        if not isinstance(entries, dict):
            raise ValueError("it sets a key on something that is no dict")
        for key, value in zip(items[::2], items[1::2], strict=True):
            entries[key if type(key) is str else _key(key)] = value
        self._named_tensors += list(map(type, items)).count(Tensor)
        limits.check(self._named_tensors, limits.TENSORS_IN_A_FILE, "tensors")

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        list.extend(target.members if isinstance(target, Placeholder) else target, items)

    def _add(self, items: list[Any]) -> None:
        set.update(self.stack[-1], map(_key, items))

    def _push(self, value: Any) -> None:
        self.stack.append(value)

    # The opcodes that would call, change or hash an object from the file, or trust a length.
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = pickle._Unpickler.dispatch | {
        pickle.REDUCE[0]: lambda self: self._reduce(self.stack.pop()),
        pickle.NEWOBJ[0]: lambda self: self._reduce(self.stack.pop()),
        pickle.NEWOBJ_EX[0]: lambda self: self._reduce(self.stack.pop(-2), self.stack.pop()),
        pickle.BUILD[0]: lambda self: self._build(self.stack.pop()),
        pickle.SETITEM[0]: lambda self: self._set([self.stack.pop(-2), self.stack.pop()]),
        pickle.SETITEMS[0]: lambda self: self._set(self.pop_mark()),
        pickle.DICT[0]: lambda self: self._set(self.pop_mark(), in_new_dict=True),
        pickle.APPEND[0]: lambda self: self._extend([self.stack.pop()]),
        pickle.APPENDS[0]: lambda self: self._extend(self.pop_mark()),
        pickle.ADDITEMS[0]: lambda self: self._add(self.pop_mark()),
        pickle.FROZENSET[0]: lambda self: self._push(frozenset(map(_key, self.pop_mark()))),
        pickle.BYTEARRAY8[0]: lambda self: self._push(
            bytearray(self.read(*struct.unpack("<Q", self.read(8))))
        ),
        # Only an out-of-band buffer is ever marked so, and a file has none.
        pickle.READONLY_BUFFER[0]: lambda self: None,
    }
