"""The containers that `torch.save` has written over the years, and bare pickles."""

import itertools
import struct
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import UntypedStorage

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import FormatError
from pyhookext.checkpoints.formats import tensors
from pyhookext.checkpoints.formats.destination import Destination, RawCheckpoint
from pyhookext.checkpoints.formats.plain import Simplifier
from pyhookext.checkpoints.formats.streams import Stream
from pyhookext.checkpoints.formats.unpickling import Unpickler
from pyhookext.text import listed

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_END, _ZIP64_END = b"PK\x05\x06", b"PK\x06\x06"


class _Storages:
    """The storages of one file, each made once, so that tensors that shared one still do."""

    def __init__(self, destination: Destination, file_size: int, byteorder: str = "little") -> None:
        self.made: dict[object, tensors.Storage] = {}
        self._destination, self._most_bytes = destination, limits.expanded_bytes(file_size)
        self._swap = byteorder != sys.byteorder
        self._bytes = 0

    def get(
        self, key: object, kind: Any, tag: str, count: int, fetch: Callable[[], memoryview]
    ) -> tensors.Storage:
        if not (isinstance(key, str | int) and isinstance(tag, str) and type(count) is int):
            raise ValueError("a storage is not described as torch would")
        dtype = tensors.storage_dtype(kind)
        if key not in self.made:
            self._destination.tags.add(tag)
            self._bytes += abs(count) * dtype.itemsize
            limits.check(self._bytes, self._most_bytes, "bytes of tensors")
            data = self._make(dtype, tag, count * dtype.itemsize, fetch)
            self.made[key] = tensors.Storage(data, dtype, self._most_bytes)
        return tensors.Storage(self.made[key].data, dtype, self._most_bytes)

    def _make(
        self, dtype: torch.dtype, tag: str, size: int, fetch: Callable[[], memoryview]
    ) -> UntypedStorage:
        if not self._destination.wants_data:
            return UntypedStorage(size, device="meta")
        data = fetch()
        if len(data) != size:
            raise ValueError(f"a storage of {size:,} bytes has {len(data):,}")
        if self._swap and data:
            swapped = torch.frombuffer(data, dtype=torch.uint8).untyped_storage().clone()
            swapped.byteswap(dtype)
            return self._destination.place(swapped, tag, borrowed=False)
        # An untyped storage may hold any dtype.
        return self._destination.storage(data, tag, 16 if dtype == torch.uint8 else dtype.itemsize)


def read_zip(data: memoryview, destination: Destination) -> RawCheckpoint:
    limits.check(_zip_entries(data), limits.TENSORS_IN_A_FILE, "entries in an archive")
    file: Any = Stream(data)
    archive = zipfile.ZipFile(file)
    entries = {entry.filename: entry for entry in archive.infolist()}
    inflated = sum(entry.file_size for entry in entries.values())
    limits.check(inflated, limits.expanded_bytes(len(data)), "bytes once unpacked")
    pickles = [name for name in entries if name.rpartition("/")[2] == "data.pkl"]
    if any(name.endswith("/model.json") for name in entries) and not pickles:
        raise FormatError(
            "Expected a checkpoint, but found TorchScript from before torch 1.3. "
            "Open it with such a torch, and save its state_dict()."
        )
    if not pickles:
        raise FormatError(
            f"Expected a checkpoint, but found a zip archive of {listed(entries, 4) or 'nothing'}. "
            "If a checkpoint is among them, unpack it first."
        )
    folder = min(pickles, key=len).removesuffix("data.pkl")

    def record(name: str) -> memoryview:
        return _zip_record(data, archive, entries[folder + name])

    byteorder = bytes(record("byteorder")).decode() if f"{folder}byteorder" in entries else "little"
    if byteorder not in ("little", "big"):
        raise ValueError("its byte order is neither little nor big")
    storages = _Storages(destination, len(data), byteorder)
    # Torch 1.4 had its own name for the folder.
    home = "tensors" if any(name.startswith(f"{folder}tensors/") for name in entries) else "data"

    def resolve(saved_id: tuple[Any, ...]) -> tensors.Storage:
        _, kind, key, tag, count = saved_id[:5]
        if not isinstance(key, str) or f"{folder}{home}/{key}" not in entries:
            raise ValueError("the data of a tensor is missing")
        storage = storages.get(key, kind, tag, count, lambda: record(f"{home}/{key}"))
        if storage.data.nbytes() != entries[f"{folder}{home}/{key}"].file_size:
            raise ValueError("the data of a tensor has the wrong size")
        return storage

    root = Unpickler(Stream(memoryview(record("data.pkl").tobytes())), resolve).load()
    kind = "torchscript-zip" if f"{folder}constants.pkl" in entries else "zip"
    return RawCheckpoint(kind, Simplifier(destination, len(data))(root))


def _zip_entries(data: memoryview) -> int:
    """The count that the archive declares, which zipfile tells only after listing them all."""
    tail = data[-(2**16 + 128) :].tobytes()
    if _ZIP_END not in tail:
        raise EOFError("the directory at the end of the archive is missing")
    start = tail.rfind(_ZIP_END) - 76
    return (
        struct.unpack_from("<Q", tail, start + 32)[0] if tail[start:].startswith(_ZIP64_END) else 0
    )


def _zip_record(data: memoryview, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> memoryview:
    """A view of the file, unless another tool has compressed it."""
    if entry.flag_bits & 1:
        raise FormatError("It is a zip archive with a password. Unpack it first.")
    if entry.compress_type != zipfile.ZIP_STORED:
        with archive.open(entry) as file:
            return memoryview(bytearray(file.read(entry.file_size)))
    stream = Stream(data)
    stream.seek(entry.header_offset)
    signature, name_length, extra_length = stream.unpack("<4s22xHH")
    if signature != b"PK\x03\x04":
        raise ValueError(f"the entry {entry.filename!r} is not where the directory says")
    stream.view(name_length + extra_length)
    return stream.view(entry.compress_size)


def read_pickle(data: memoryview, destination: Destination) -> RawCheckpoint:
    """Torch's format before 1.6, which is a row of pickles; or what `pickle.dump` wrote."""

    def embedded(inner: bytes) -> Any:
        stream = Stream(memoryview(bytearray(inner)))
        if Unpickler(stream).load() != _LEGACY_MAGIC:
            raise ValueError("a storage is not as torch would pickle it")
        return _legacy(stream, destination)

    stream = Stream(data)
    first = Unpickler(stream, embedded=embedded).load()
    is_legacy = type(first) is int and first == _LEGACY_MAGIC
    root = Simplifier(destination, len(data))(_legacy(stream, destination) if is_legacy else first)
    return RawCheckpoint("legacy" if is_legacy else "pickle", root)


def _legacy(stream: Stream, destination: Destination) -> Any:
    for _version_and_system in range(2):
        Unpickler(stream).load()
    start, size = stream.tell(), len(stream.data)
    data: dict[object, memoryview] = {}

    def unpickle(storages: _Storages) -> Any:
        def resolve(saved_id: tuple[Any, ...]) -> Any:
            if saved_id[0] == "module":
                return saved_id[1]
            _, kind, key, tag, count, view = saved_id
            storage = storages.get(key, kind, tag, count, lambda: data[key])
            return storage.part(*view[1:]) if view else storage

        stream.seek(start)
        return Unpickler(stream, resolve).load()

    # The data follows the pickle, and only the pickle tells how long each piece is.
    outline = _Storages(Destination("meta") if destination.wants_data else destination, size)
    root = unpickle(outline)
    for key in Unpickler(stream).load():
        if not isinstance(key, str) or key not in outline.made:
            raise ValueError("it has data that belongs to no tensor")
        stream.view(8)
        data[key] = stream.view(outline.made[key].data.nbytes())
    if len(data) < len(outline.made):
        raise ValueError("the data of a tensor is missing")
    return unpickle(_Storages(destination, size)) if destination.wants_data else root


def read_tar(data: memoryview, destination: Destination) -> RawCheckpoint:
    """The format of torch before 0.1.10."""
    file: Any = Stream(data)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members = {member.name: member for member in itertools.islice(archive, 16)}
    if not {"storages", "tensors", "pickle"} <= set(members):
        raise FormatError(
            f"Expected a checkpoint, but found a tar archive of {listed(members, 4)}. "
            "If a checkpoint is among them, unpack it first."
        )

    def member(name: str) -> Stream:
        file.seek(members[name].offset_data)
        return Stream(file.view(members[name].size))

    def records(stream: Stream) -> Iterator[Any]:
        count = Unpickler(stream).load()
        limits.check(count, limits.TENSORS_IN_A_FILE, "tensors")
        return (Unpickler(stream).load() for _ in range(count))

    storages, stream = _Storages(destination, len(data)), member("storages")
    objects: dict[int, Any] = {}
    for key, tag, kind in records(stream):
        (count,) = stream.unpack("<q")
        start, size = stream.tell(), count * tensors.storage_dtype(kind).itemsize
        objects[int(key)] = storages.get(key, kind, tag, count, partial(stream.view, size))
        stream.seek(start + size)
    for key, whole, offset, count in Unpickler(stream).load():
        objects[int(key)] = objects[int(whole)].part(offset, count)
    stream = member("tensors")
    for key, storage, _ in records(stream):
        (rank,) = stream.unpack("<I4x")
        limits.check(rank, limits.DIMENSIONS, "dimensions in a tensor")
        shape, strides = stream.unpack(f"<{rank}q"), stream.unpack(f"<{rank}q")
        whole = None if storage is None else objects[int(storage)]
        objects[int(key)] = tensors.strided(whole, stream.unpack("<q")[0], shape, strides)

    def resolve(saved_id: Any) -> Any:
        return saved_id[0] if isinstance(saved_id, tuple) else objects[int(saved_id)]

    root = Unpickler(member("pickle"), resolve).load()
    return RawCheckpoint("tar", Simplifier(destination, len(data))(root))
