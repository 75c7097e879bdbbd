"""Where a reader puts the tensors, and what it gives back."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from pyhookext.checkpoints.errors import FormatError
from pyhookext.devices.resolving import DeviceLike, resolve_device
from pyhookext.errors import InvalidTypeError, type_name

MapLocation = DeviceLike | Mapping[Any, DeviceLike] | Callable[[UntypedStorage, str], Any] | None

# The version of what `save_checkpoint` writes, and the name under which a file carries it.
VERSION = 1
MARK = "_pyhookext"


def check_mark(mark: object) -> None:
    version = mark.get("version") if isinstance(mark, dict) else None
    if type(version) is not int or version > VERSION:
        found = f"version {version}" if type(version) is int else "no version"
        raise FormatError(
            f"Expected version {VERSION} of pyhookext's checkpoint format, but found {found}. "
            "Upgrade pyhookext, or open the file with torch.load or safetensors."
        )


class RawCheckpoint(NamedTuple):
    format: str
    root: Any
    # What a format keeps apart from its tensors.
    extras: Mapping[str, Any] = {}


class Destination:
    """Where a file's tensors go. With `mmap`, those on the CPU stay views of the file."""

    def __init__(self, map_location: MapLocation = "cpu", *, mmap: bool = False) -> None:
        if not (callable(map_location) or isinstance(map_location, DeviceLike | Mapping | None)):
            raise InvalidTypeError(
                "Expected map_location to be a device, a dict of devices, a function or None, "
                f"but found {type_name(map_location)}."
            )
        self._mmap, self._function = mmap, map_location if callable(map_location) else None
        self._only = resolve_device(map_location) if isinstance(map_location, DeviceLike) else None
        table = map_location if isinstance(map_location, Mapping) else {}
        self._table = {str(tag): device for tag, device in table.items()}
        self.wants_data = self._only != torch.device("meta")
        # The device tags that the file has.
        self.tags: set[str] = set()

    def storage(self, storage: UntypedStorage, tag: str) -> Any:
        if self._function is not None:
            chosen = self._function(storage if self._mmap else storage.clone(), tag)
            if chosen is not None:
                return chosen
        if self._mmap and self._only == storage.device:
            return storage
        return self._moved(over(storage, torch.uint8), tag).untyped_storage()

    def tensor(self, tensor: Tensor) -> Tensor:
        """For a contiguous tensor from a format that has no device tags."""
        if self._function is None:
            return self._moved(tensor, "cpu")
        storage = self.storage(tensor.clone().untyped_storage(), "cpu")
        return over(storage, tensor.dtype).view(tensor.shape)

    def _moved(self, tensor: Tensor, tag: str) -> Tensor:
        wanted = self._table.get(tag, self._table.get(tag.partition(":")[0], tag))
        return tensor.to(self._only or resolve_device(wanted), copy=not self._mmap)


def over(storage: UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    """A tensor on `storage`: all of it, or by offset, shape and strides."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def bytes_tensor(data: Any, dtype: torch.dtype, byteorder: str = "little") -> Tensor:
    """A view of `data`, or a copy where values of `dtype` need another alignment or byte order."""
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    tensor = torch.frombuffer(data, dtype=torch.uint8)
    if byteorder != sys.byteorder:
        (tensor := tensor.clone()).untyped_storage().byteswap(dtype)
    # Untyped bytes may hold any dtype.
    alignment = 16 if dtype == torch.uint8 else dtype.itemsize
    return tensor.clone() if tensor.data_ptr() % alignment else tensor
