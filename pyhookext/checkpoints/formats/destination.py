"""Where a reader puts the tensors, and what it gives back."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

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


@dataclasses.dataclass
class RawCheckpoint:
    format: str
    root: Any
    # What a format keeps apart from its tensors.
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)


class Destination:
    """Where a file's tensors go. It notes the device tags that it meets.

    With `mmap`, tensors on the CPU are views of the file wherever they can be.
    """

    def __init__(self, map_location: MapLocation = "cpu", *, mmap: bool = False) -> None:
        self.tags: set[str] = set()
        self.mmap = mmap
        self._function = map_location if callable(map_location) else None
        self._devices: dict[str, torch.device] = {}
        self._table: dict[str, DeviceLike] = {}
        self._only: torch.device | None = None
        if isinstance(map_location, Mapping):
            self._table = {str(tag): device for tag, device in map_location.items()}
        elif isinstance(map_location, DeviceLike):
            self._only = resolve_device(map_location)
        elif map_location is not None and self._function is None:
            raise InvalidTypeError(
                "Expected map_location to be a device, a dict of devices, a function or None, "
                f"but found {type_name(map_location)}."
            )
        self.wants_data = self._only != torch.device("meta")

    def storage(self, data: memoryview, tag: str, alignment: int) -> UntypedStorage:
        if not data:
            return self.place(UntypedStorage(0, device="cpu"), tag, borrowed=False)
        storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
        if storage.data_ptr() % alignment:
            return self.place(storage.clone(), tag, borrowed=False)
        return self.place(storage, tag, borrowed=True)

    def place(self, storage: UntypedStorage, tag: str, *, borrowed: bool) -> UntypedStorage:
        if self._function is not None:
            if borrowed and not self.mmap:
                storage, borrowed = storage.clone(), False
            if (chosen := self._function(storage, tag)) is not None:
                return chosen  # type: ignore[no-any-return]
        device = self._device(tag)
        if device.type != "cpu":
            return over(storage, torch.uint8).to(device).untyped_storage()
        return storage.clone() if borrowed and not self.mmap else storage

    def tensor(self, tensor: Tensor, *, borrowed: bool) -> Tensor:
        """For a contiguous tensor from a format that has no device tags."""
        if self._function is None:
            device = self._device("cpu")
            return tensor.to(device, copy=borrowed and not self.mmap)
        storage = self.place(tensor.clone().untyped_storage(), "cpu", borrowed=False)
        return over(storage, tensor.dtype).view(tensor.shape)

    def _device(self, tag: str) -> torch.device:
        if tag not in self._devices:
            table = self._table
            wanted = table.get(tag, table.get(tag.partition(":")[0], tag))
            self._devices[tag] = self._only or resolve_device(wanted)
        return self._devices[tag]


def over(storage: UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    """A tensor on `storage`: all of it, or by offset, shape and strides."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
