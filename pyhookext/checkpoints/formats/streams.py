"""A file's bytes, mapped so that only the parts that are used get read."""

import errno
import io
import mmap
import os
import stat
import struct
from pathlib import Path
from typing import Any


def map_file(path: Path, *, for_tensors: bool = True) -> memoryview:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size:
            # Tensors must be writable, but a writable map counts against the machine's memory.
            access = mmap.ACCESS_COPY if for_tensors else mmap.ACCESS_READ
            try:
                return memoryview(mmap.mmap(file.fileno(), 0, access=access))
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise
        return memoryview(bytearray(file.read() if not stat.S_ISCHR(status.st_mode) else b""))


class Stream:
    """A file object over a memoryview. No length in the data can make it allocate more."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self._position = 0

    def view(self, count: int) -> memoryview:
        start, end = self._position, self._position + count
        if not start <= end <= len(self.data):
            raise EOFError(f"it ends at byte {len(self.data):,}, but should go on to {end:,}")
        self._position = end
        return self.data[start:end]

    def quick(self) -> Any:
        """A file at this position, in C where there is one: a pickle is read byte by byte."""
        whole = self.data.obj
        if not isinstance(whole, mmap.mmap | bytes) or len(whole) != len(self.data):
            return self
        file = io.BytesIO(whole) if isinstance(whole, bytes) else whole
        file.seek(self._position)
        return file

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.view(struct.calcsize(layout)))

    def read(self, count: int = -1) -> bytes:
        left = len(self.data) - self._position
        return bytes(self.view(left if count < 0 else min(count, left))) if left > 0 else b""

    def readline(self) -> bytes:
        for reach in (2**8, 2**16, 2**24):
            end = self.data[self._position : self._position + reach].tobytes().find(b"\n")
            if end >= 0:
                return bytes(self.view(end + 1))
        raise EOFError("a line in it has no end")

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self.data))[whence]
        if position < 0:
            # As a real file would; zipfile counts on it.
            raise OSError("it points to before its own start")
        self._position = position
        return position

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position
