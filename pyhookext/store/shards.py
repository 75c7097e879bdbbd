"""A shard: a safetensors file with the rows, indices and statistics of some batches."""

import bisect
import itertools
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext.checkpoints.formats.safetensors_files import DTYPES, write_safetensors
from pyhookext.files import MissingFileError, file_errors, replacing
from pyhookext.store.fingerprints import as_bytes, host_bytes, short_digest
from pyhookext.store.manifest import DamagedError, Shard, Stream

_REPAIR = "run the same collect call again, which makes that shard anew."


class IndexedRows(NamedTuple):
    """Rows with the sample and the token of each. `tokens` is None where rows are samples."""

    rows: Any
    samples: Tensor
    tokens: Tensor | None


def checksums(rows: Tensor, samples: Tensor, tokens: Tensor | None) -> Tensor:
    """The sum of each row's words, modulo 2^64.

    One per row, because a shuffle reads a little of every shard, and would otherwise have to read
    the whole store before its first batch.
    """
    width = math.prod(rows.shape[1:]) * rows.itemsize
    words = (torch.int64, torch.int32, torch.int16, torch.uint8)
    word = next(each for each in words if width % each.itemsize == 0)
    sums = as_bytes(rows).view(word).view(len(rows), width // word.itemsize).sum(1)
    # These tie a row to its indices, and keep a stretch of zeros from passing.
    salts = samples * 0x2545F4914F6CDD1D + 1
    salts = salts if tokens is None else salts + tokens * 0x5851F42D4C957F2D
    return sums + salts.to(sums.device, non_blocking=True)


def run_field(number: int) -> str:
    """A stream's rows are several tensors if their shape changes."""
    return f"rows.{number}" if number else "rows"


def write_shard(path: Path, streams: dict[Stream, dict[str, Tensor]]) -> tuple[str, int]:
    """Returns the digest of its header, and its size."""
    tensors, digests = {}, {}
    for stream, fields in streams.items():
        for field, tensor in fields.items():
            tensors[_key(stream, field)] = tensor
            if not field.startswith(("rows", "checks")):
                digests[_key(stream, field)] = short_digest(host_bytes(tensor))
    with replacing(path) as temporary:
        write_safetensors(tensors, {"digests": json.dumps(digests)}, temporary)
    return short_digest(_read_header(path)), path.stat().st_size


def intact_header(path: Path, shard: Shard) -> bytes | None:
    """None unless the file has the listed size and header. Rows are checked when they are read."""
    with file_errors("read", path):
        header = _read_header(path) if path.exists() and path.stat().st_size == shard.size else b""
    return header if short_digest(header) == shard.header else None


class StreamReader:
    """One stream of one shard.

    It looks up its own entries in the header. The library would parse those of every layer, each
    time that a shuffle comes back to the file.
    """

    def __init__(self, path: Path, shard: Shard, stream: Stream) -> None:
        self.path, self._shard, self.stream, self.part = path, shard, stream, shard.parts[stream]
        self._entries: dict[str, tuple[int, int, torch.dtype, list[int]]] = {}
        self._file_seen: tuple[int, ...] = ()

    def map(self) -> dict[str, Tensor]:
        """The rows with their indices and checksums. A mapping holds no file descriptor."""
        status = self.path.stat() if self.path.exists() else None
        seen = (status.st_ino, status.st_mtime_ns, status.st_size) if status else (0,)
        if seen != self._file_seen:
            self._entries, self._file_seen = self._find_rows(self._header()), seen
        return self._mapped(self._entries)

    def read(
        self, mapped: dict[str, Tensor], at: Tensor, into: Tensor | None = None
    ) -> IndexedRows:
        """Copies of rows that have one shape."""
        run, within = 0, at
        if self.part.shape is None:
            runs = (len(rows) for field, rows in mapped.items() if field.startswith("rows"))
            starts = [0, *itertools.accumulate(runs)]
            run = bisect.bisect_right(starts, int(at[0])) - 1
            within = at - starts[run]
        rows = torch.index_select(mapped[run_field(run)], 0, within, out=into)
        tokens = mapped["tokens"][at] if self.part.masked else None
        found = IndexedRows(rows, mapped["samples"][at], tokens)
        if not torch.equal(checksums(*found), mapped["checks"][at]):
            raise self._damaged(f"rows of {self.stream.name!r} fail their checksum")
        return found

    def fields(self, *names: str) -> list[Tensor]:
        """Copies of the indices or the statistics, as far as the stream has them."""
        header = self._header()
        found = {name: x.clone() for name, x in self._mapped(self._find(header, names)).items()}
        for name, tensor in found.items():
            if short_digest(host_bytes(tensor)).encode() not in header:
                raise self._damaged(f"the {name} of {self.stream.name!r} fail their checksum")
        return list(found.values())

    def _header(self) -> bytes:
        if not self.path.exists():
            raise MissingFileError(f"The shard {self.path} is missing. Restore it, or {_REPAIR}")
        if (header := intact_header(self.path, self._shard)) is None:
            raise self._damaged("its size or header is not what the manifest lists")
        return header

    def _find(self, header: bytes, fields: Iterable[str]) -> dict[str, Any]:
        """The bytes, dtype and shape of each field, up to the first that is not there."""
        entries = {}
        for field in fields:
            key = json.dumps(_key(self.stream, field), ensure_ascii=False).encode() + b":{"
            if (start := header.find(b"," + key) + len(key)) < len(key):
                break
            entry = json.loads(header[start : header.index(b"}", start) + 1])
            begin, end = (8 + len(header) + offset for offset in entry["data_offsets"])
            entries[field] = begin, end, DTYPES[entry["dtype"]], entry["shape"]
        return entries

    def _find_rows(self, header: bytes) -> dict[str, Any]:
        part = self.part
        indices = self._find(header, ["samples", "checks", "tokens"][: 2 + part.masked])
        runs = self._find(header, map(run_field, range(1) if part.shape else itertools.count()))
        layouts = [(dtype, tuple(shape[1:])) for *_, dtype, shape in runs.values()]
        if (
            sum(shape[0] for *_, shape in runs.values()) != part.rows
            or (part.shape is not None and layouts != [(part.dtype, part.shape)])
            or len(indices) != 2 + part.masked
        ):
            raise self._damaged("it has other rows than the manifest lists")
        return runs | indices

    def _mapped(self, entries: dict[str, Any]) -> dict[str, Tensor]:
        # As bytes, because torch takes no other name that is not UTF-8.
        name: Any = bytes(self.path)
        data = torch.from_file(name, False, self._shard.size, dtype=torch.uint8, device="cpu")
        return {
            field: data[begin:end].view(dtype).view(shape)
            for field, (begin, end, dtype, shape) in entries.items()
        }

    def _damaged(self, sign: str) -> DamagedError:
        return DamagedError(
            f"The shard {self.path} is damaged: {sign}. Restore it, or delete it and {_REPAIR}"
        )


def _key(stream: Stream, field: str) -> str:
    return f"{stream.name}/{stream.at}/{stream.call}/{field}"


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size))
