"""A file's bytes, mapped so that only the parts that are used get read."""

import errno
import mmap
import struct
from pathlib import Path
from typing import Any

from pyhookext.checkpoints.errors import FormatError


class MappedFile(mmap.mmap):
    """A file object in which no declared length can allocate more than the file has."""

    def view(self, count: int) -> memoryview:
        start, end = self.tell(), self.tell() + count
        if not start <= end <= len(self):
            raise EOFError(f"it ends at byte {len(self):,}, but should go on to {end:,}")
        self.seek(end)
        return memoryview(self)[start:end]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.view(struct.calcsize(layout)))

    def seekable(self) -> bool:  # type: ignore[override, unused-ignore]
        return True


def map_file(path: Path, for_tensors: bool, start: int = 0, length: int = 0) -> MappedFile:
    """All of the file, or a map that stands at `start` and ends after `length` bytes."""
    lead = start % mmap.ALLOCATIONGRANULARITY
    # Tensors must be writable, but a writable map counts against the machine's memory.
    access = mmap.ACCESS_COPY if for_tensors or lead else mmap.ACCESS_READ
    with path.open("rb") as file:
        if path.is_file() and path.stat().st_size:
            try:
                mapped = MappedFile(
                    file.fileno(), lead + length, access=access, offset=start - lead
                )
                if lead:
                    # Or zipfile may take the end of the archive before this one for its own.
                    mapped.write(bytes(lead))
                return mapped
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise
            file.seek(start)
        return map_bytes(b"" if path.is_char_device() else file.read(length or -1))


def map_bytes(data: bytes | memoryview) -> MappedFile:
    if not data:
        raise FormatError("Expected a checkpoint, but found an empty file. Save or get it again.")
    file = MappedFile(-1, len(data), access=mmap.ACCESS_COPY)
    file[:] = data
    return file
