"""The containers that `torch.save` has written over the years, and bare pickles."""

import itertools
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from torch import UntypedStorage

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import FormatError
from pyhookext.checkpoints.formats import tensors
from pyhookext.checkpoints.formats.destination import Destination, RawCheckpoint, bytes_tensor
from pyhookext.checkpoints.formats.mapped_files import MappedFile, map_bytes
from pyhookext.checkpoints.formats.unpickling import unpickle
from pyhookext.text import listed

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_UNPACK = "If a checkpoint is among them, unpack it first."


class _Storages:
    """The storages of one file, each made once, so that tensors that shared one still do."""

    def __init__(self, destination: Destination, file_size: int, byteorder: str = "little") -> None:
        self.made: dict[object, UntypedStorage] = {}
        self._destination, self._byteorder = destination, byteorder
        self._bytes, self._most_bytes = 0, limits.expanded_bytes(file_size)

    def get(
        self, key: object, kind: Any, tag: str, count: int, fetch: Callable[[], memoryview]
    ) -> tensors.Storage:
        if not (isinstance(key, str | int) and isinstance(tag, str) and type(count) is int):
            raise ValueError("a storage is not described as torch would")
        dtype = tensors.storage_dtype(kind)
        if key not in self.made:
            self._destination.tags.add(tag)
            self._bytes += abs(size := count * dtype.itemsize)
            limits.check(self._bytes, self._most_bytes, "bytes of tensors")
            if not self._destination.wants_data:
                self.made[key] = UntypedStorage(size, device="meta")
            elif len(data := fetch()) == size:
                storage = bytes_tensor(data, dtype, self._byteorder).untyped_storage()
                self.made[key] = self._destination.storage(storage, tag)
            else:
                raise ValueError(f"a storage of {size:,} bytes has {len(data):,}")
        return tensors.Storage(self.made[key], dtype, self._most_bytes)


def read_zip(file: MappedFile, destination: Destination) -> RawCheckpoint:
    # The count in the Zip64 record, which zipfile tells only after listing the entries.
    declared = int.from_bytes(file[-66:-58], "little") if file[-98:-94] == b"PK\6\6" else 0
    limits.check(declared, limits.TENSORS_IN_A_FILE, "entries in an archive")
    archive = zipfile.ZipFile(file)  # type: ignore[call-overload, unused-ignore]
    entries = {entry.filename: entry for entry in archive.infolist()}
    inflated = sum(entry.file_size for entry in entries.values())
    limits.check(inflated, limits.expanded_bytes(len(file)), "bytes once unpacked")
    pickles = [name for name in entries if name.rpartition("/")[2] == "data.pkl"]
    if not pickles or any(entry.flag_bits & 1 for entry in entries.values()):
        found = f"a zip archive of {listed(entries, 4)}. {_UNPACK}"
        if any(name.endswith("/model.json") for name in entries):
            found = "TorchScript from before torch 1.3. Save its state_dict() with such a torch."
        raise FormatError(f"Expected a checkpoint, but found {found}")
    folder = min(pickles, key=len).removesuffix("data.pkl")

    def record(name: str) -> memoryview:
        """A view of the file, unless another tool has compressed it."""
        entry = entries[folder + name]
        if entry.compress_type != zipfile.ZIP_STORED:
            with archive.open(entry) as opened:
                return memoryview(bytearray(opened.read(entry.file_size)))
        file.seek(entry.header_offset)
        signature, *name_and_extra = file.unpack("<4s22xHH")
        if signature != b"PK\3\4":
            raise ValueError(f"the entry {entry.filename!r} is not where the directory says")
        return file.view(sum(name_and_extra) + entry.file_size)[sum(name_and_extra) :]

    byteorder = bytes(record("byteorder")).decode() if f"{folder}byteorder" in entries else "little"
    if byteorder not in ("little", "big"):
        raise ValueError("its byte order is neither little nor big")
    storages = _Storages(destination, len(file), byteorder)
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

    kind = "torchscript-zip" if f"{folder}constants.pkl" in entries else "zip"
    return RawCheckpoint(kind, unpickle(map_bytes(record("data.pkl")), resolve))


def read_pickle(file: MappedFile, destination: Destination) -> RawCheckpoint:
    """Torch's format before 1.6, which is a row of pickles; or what `pickle.dump` wrote."""

    def embedded(data: bytes) -> Any:
        if unpickle(inner := map_bytes(data)) != _LEGACY_MAGIC:
            raise ValueError("a storage is not as torch would pickle it")
        return _legacy(inner, destination)

    first = unpickle(file, embedded=embedded)
    if type(first) is int and first == _LEGACY_MAGIC:
        return RawCheckpoint("legacy", _legacy(file, destination))
    return RawCheckpoint("pickle", first)


def _legacy(file: MappedFile, destination: Destination) -> Any:
    for _version_and_system in range(2):
        unpickle(file)
    start = file.tell()
    data: dict[object, memoryview] = {}

    def read(storages: _Storages) -> Any:
        def resolve(saved_id: tuple[Any, ...]) -> Any:
            if saved_id[0] == "module":
                return saved_id[1]
            _, kind, key, tag, count, view = saved_id
            storage = storages.get(key, kind, tag, count, lambda: data[key])
            return storage.part(*view[1:]) if view else storage

        file.seek(start)
        return unpickle(file, resolve)

    # The data follows the pickle, and only the pickle tells how long each piece is.
    outline = _Storages(Destination("meta") if destination.wants_data else destination, len(file))
    root = read(outline)
    for key in unpickle(file):
        if not isinstance(key, str) or key not in outline.made:
            raise ValueError("it has data that belongs to no tensor")
        data[key] = file.view(8 + outline.made[key].nbytes())[8:]
    if len(data) < len(outline.made):
        raise ValueError("the data of a tensor is missing")
    return read(_Storages(destination, len(file))) if destination.wants_data else root


def read_tar(file: MappedFile, destination: Destination) -> RawCheckpoint:
    """The format of torch before 0.1.10."""
    with tarfile.open(fileobj=file, mode="r:") as archive:  # type: ignore[call-overload, unused-ignore]
        starts = {member.name: member.offset_data for member in itertools.islice(archive, 16)}
    if not {"storages", "tensors", "pickle"} <= set(starts):
        found = f"a tar archive of {listed(starts, 4)}"
        raise FormatError(f"Expected a checkpoint, but found {found}. {_UNPACK}")

    def records(name: str) -> Iterator[Any]:
        file.seek(starts[name])
        limits.check(count := unpickle(file), limits.TENSORS_IN_A_FILE, "tensors")
        return (unpickle(file) for _ in range(count))

    storages = _Storages(destination, len(file))
    objects: dict[int, Any] = {}
    for key, tag, kind in records("storages"):
        (count,) = file.unpack("<q")
        data = file.view(count * tensors.storage_dtype(kind).itemsize)
        objects[int(key)] = storages.get(key, kind, tag, count, lambda: data)  # noqa: B023
    for key, whole, offset, count in unpickle(file):
        objects[int(key)] = objects[int(whole)].part(offset, count)
    for key, storage, _ in records("tensors"):
        (rank,) = file.unpack("<I4x")
        limits.check(rank, limits.DIMENSIONS, "dimensions in a tensor")
        shape, strides = file.unpack(f"<{rank}q"), file.unpack(f"<{rank}q")
        whole = None if storage is None else objects[int(storage)]
        objects[int(key)] = tensors.strided(whole, file.unpack("<q")[0], shape, strides)
    file.seek(starts["pickle"])
    root = unpickle(file, lambda name: name[0] if isinstance(name, tuple) else objects[int(name)])
    return RawCheckpoint("tar", root)
