"""A segment: the record of one writer's window of steps, as a safetensors file."""

import contextlib
import ctypes
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext.checkpoints.formats.safetensors_files import DTYPES, write_safetensors
from pyhookext.errors import type_name
from pyhookext.record import codec
from pyhookext.record.record import Record
from pyhookext.record.rows import SiteRows, integers

FORMAT, VERSION = "pyhookext.log", 1
# Odd, so that no change of a single word goes unseen, and different, so that no swap does.
_WEIGHTS = integers([(0x2545F4914F6CDD1D * (2 * n + 1)) % 2**63 for n in range(20)])


class DamagedSegmentError(codec.DamagedRecordError):
    """A segment cannot be read. The message is the sign of it."""


class Span(NamedTuple):
    # Where the writer's attempt began, and the first and the last step of this window.
    start: int
    first: int
    last: int


def write_segment(path: Path, temporary: Path, record: Record, span: Span) -> None:
    """The file appears whole or not at all, and takes the place of any earlier one."""
    tensors, steps = codec.encode(record), json.dumps(span)
    tensors["totals.checksums"] = _checksums_of_totals(record)
    tensors |= {f"{x}.checksums": _checksums(getattr(record, x)) for x in codec.TABLES}
    checksum = _checksum_of_header(tensors["header"], steps)
    metadata = {"format": FORMAT, "version": str(VERSION), "steps": steps, "checksum": checksum}
    try:
        # The library makes files that only their owner can read.
        temporary.touch()
        mode = temporary.stat().st_mode
        write_safetensors(tensors, metadata, temporary)
        temporary.chmod(mode)
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


class SegmentFile:
    """Checks what it reads. Sites have checksums of their own, so one can be read alone."""

    def __init__(self, path: Path, in_memory: bool) -> None:
        """A file that is not `in_memory` is mapped, so it must not be replaced meanwhile."""
        with _as_damage():
            # The library maps a file only if its path is UTF-8.
            read = _copied if in_memory or not str(path).isprintable() else _mapped
            self._tensors, metadata = read(path)
            if metadata["format"] != FORMAT:
                raise ValueError("it is no segment")
            version = int(metadata["version"])
        codec.check_version(version, VERSION, str(path))
        with _as_damage():
            steps, self.checksum = metadata["steps"], metadata["checksum"]
            if self.checksum != _checksum_of_header(self._tensors["header"], steps):
                raise ValueError("its header fails its checksum")
            self.span = Span(*map(codec.natural, json.loads(steps)))
            self.history_rows = len(self._tensors["history.keys"])

    def totals(self) -> Record:
        """All but the tables."""
        with _as_damage():
            record = codec.checked(codec.decode_totals(self._tensors, "It"))
            if not _checksums_of_totals(record).equal(self._tensors["totals.checksums"]):
                raise ValueError("its totals fail their checksum")
            return record

    def rows(self, table: str, sites: Tensor | None = None) -> SiteRows:
        """Of the sites at the given places, or of all."""
        with _as_damage():
            rows = codec.decode_rows(self._tensors, table, sites)
            stored = self._tensors[f"{table}.checksums"]
            if not _checksums(rows).equal(stored if sites is None else stored[sites]):
                raise ValueError(f"the rows of its {table} fail their checksum")
            return rows

    def whole(self) -> Record:
        tables = {name: self.rows(name) for name in codec.TABLES}
        with _as_damage():
            return codec.checked(replace(self.totals(), **tables))  # type: ignore[arg-type]


def _mapped(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with _library().safe_open(path, framework="pt") as file:
        return {name: file.get_tensor(name) for name in list(file.keys())}, file.metadata()


def _copied(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    data, tensors = path.read_bytes(), {}
    for name, each in _library().deserialize(data):
        dtype = DTYPES[each["dtype"]]
        flat = torch.frombuffer(each["data"], dtype=dtype) if each["data"] else integers([])
        tensors[name] = flat.to(dtype).view(each["shape"])
    return tensors, json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]


def _library() -> Any:
    """Imported late, to keep `import pyhookext` quick."""
    import safetensors

    return safetensors


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (DamagedSegmentError, MemoryError):
        raise
    except Exception as error:  # That of safetensors has no narrower base.
        raise DamagedSegmentError(str(error) or type_name(error)) from error


def _checksum_of_header(header: Tensor, steps: str) -> str:
    return f"{zlib.crc32(ctypes.string_at(header.data_ptr(), header.nbytes) + steps.encode()):08x}"


def _checksums_of_totals(record: Record) -> Tensor:
    return _weighted(torch.cat([record.totals, record.onsets.flatten(1)], 1)) + 1


def _checksums(rows: SiteRows) -> Tensor:
    values = rows.values[:, None] if rows.values.dim() == 1 else rows.values
    sums = _weighted(values) + rows.keys.long() * _WEIGHTS[-1]
    return (rows.lengths + 1).index_add_(0, rows.sites, sums)


def _weighted(words: Tensor) -> Tensor:
    """Each row's sum, modulo 2^64."""
    return torch.mv(words, _WEIGHTS[: words.size(1)])
