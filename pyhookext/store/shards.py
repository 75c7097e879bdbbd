"""A shard: a safetensors file with the rows, indices and statistics of some batches."""

import bisect
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext.checkpoints.formats.safetensors_files import write_safetensors
from pyhookext.files import MissingFileError, file_errors, replacing
from pyhookext.kernels.binning import LogBins
from pyhookext.kernels.state import State
from pyhookext.store.fingerprints import host_bytes, row_salts, row_sums, short_digest
from pyhookext.store.manifest import DamagedError, Part, Stream

_REPAIR = "run the same collect call again, which makes that shard anew."


class Contents(NamedTuple):
    """One stream in one shard. `runs` are the rows: several tensors only if their shape changes."""

    runs: list[Tensor]
    samples: Tensor
    tokens: Tensor | None
    checks: Tensor
    state: State


class Location(NamedTuple):
    """Where some of a stream's rows are, and how the manifest describes them."""

    path: Path
    header: str
    size: int
    stream: Stream
    part: Part


class IndexedRows(NamedTuple):
    """Rows with the sample and the token of each. `tokens` is None where rows are samples."""

    rows: Tensor
    samples: Tensor
    tokens: Tensor | None


def write_shard(path: Path, streams: dict[Stream, Contents]) -> tuple[str, int]:
    """Returns the digest of its header, and its size."""
    tensors, digests = {}, {}
    for stream, contents in streams.items():
        assert contents.state.counters is not None
        occupied = contents.state.counters.nonzero().flatten()
        small = {
            "samples": contents.samples,
            "tokens": contents.tokens,
            "moments": contents.state.words,
            "histogram": torch.stack([occupied, contents.state.counters[occupied]]),
            "channels": contents.state.channels,
        }
        for field, tensor in small.items():
            if tensor is not None:
                tensors[_key(stream, field)] = tensor
                digests[_key(stream, field)] = short_digest(host_bytes(tensor))
        tensors[_key(stream, "checks")] = contents.checks
        tensors.update({_run_key(stream, n): run for n, run in enumerate(contents.runs)})
    with replacing(path) as temporary:
        write_safetensors(tensors, {"digests": json.dumps(digests)}, temporary)
    size = path.stat().st_size
    return _header_digest(path, size), size


def is_in_place(path: Path, header: str, size: int) -> bool:
    """Whether the file has the listed size and header. Its rows are checked when they are read."""
    with file_errors("read", path):
        return path.exists() and (path.stat().st_size, _header_digest(path, size)) == (size, header)


class Mapped:
    """One stream of a shard, mapped into memory. It holds no file descriptor."""

    def __init__(self, location: Location) -> None:
        import safetensors

        self._path, header, size, self._stream, part = location
        if not self._path.exists():
            raise MissingFileError(f"The shard {self._path} is missing. Restore it, or {_REPAIR}")
        if not is_in_place(self._path, header, size):
            raise self._damaged("its size or header is not what the manifest lists")
        library: Any = safetensors
        prefix = _key(self._stream, "")
        with file_errors("read", self._path), library.safe_open(self._path, "pt") as file:
            self._digests: str = file.metadata()["digests"]
            keys = file.keys()
            self._tensors = {key: file.get_tensor(key) for key in keys if key.startswith(prefix)}
        found = (self._tensors.get(_run_key(self._stream, n)) for n in itertools.count())
        self._runs: list[Any] = list(itertools.takewhile(lambda run: run is not None, found))
        self._starts = [0, *itertools.accumulate(map(len, self._runs))]
        if (
            self._starts[-1] != part.rows
            or (part.shape is not None and _layouts(self._runs) != [(part.shape, part.dtype)])
            or part.masked != (_key(self._stream, "tokens") in self._tensors)
        ):
            raise self._damaged("it has other rows than the manifest lists")

    def read(self, positions: Tensor, into: Tensor | None = None) -> IndexedRows:
        """Copies of rows that have one shape."""
        run = bisect.bisect_right(self._starts, int(positions[0])) - 1
        rows = torch.index_select(self._runs[run], 0, positions - self._starts[run], out=into)
        samples = self._tensors[_key(self._stream, "samples")][positions]
        tokens = self._tensors.get(_key(self._stream, "tokens"))
        tokens = None if tokens is None else tokens[positions]
        checks = self._tensors[_key(self._stream, "checks")][positions]
        if not torch.equal(row_sums(rows) + row_salts(samples, tokens), checks):
            raise self._damaged(f"rows of {self._stream.name!r} fail their checksum")
        return IndexedRows(rows, samples, tokens)

    def whole(self, field: str) -> Tensor:
        """A copy of the indices, or of a part of the statistics."""
        key = _key(self._stream, field)
        tensor: Tensor = self._tensors[key].clone()
        if short_digest(host_bytes(tensor)) != json.loads(self._digests)[key]:
            raise self._damaged(f"the {field} of {self._stream.name!r} fail their checksum")
        return tensor

    def state(self) -> State:
        occupied, counts = self.whole("histogram")
        counters = counts.new_zeros(LogBins.n + 2).index_add_(0, occupied, counts)
        has_channels = _key(self._stream, "channels") in self._tensors
        channels = self.whole("channels") if has_channels else None
        return State(self.whole("moments"), counters, LogBins(), channels=channels)

    def _damaged(self, sign: str) -> DamagedError:
        return DamagedError(
            f"The shard {self._path} is damaged: {sign}. Restore it, or delete it and {_REPAIR}"
        )


def _layouts(runs: list[Tensor]) -> list[tuple[tuple[int, ...], torch.dtype]]:
    return [(tuple(run.shape[1:]), run.dtype) for run in runs]


def _key(stream: Stream, field: str) -> str:
    return f"{stream.name}/{stream.at}/{stream.call}/{field}"


def _run_key(stream: Stream, number: int) -> str:
    return _key(stream, f"rows.{number}" if number else "rows")


def _header_digest(path: Path, size: int) -> str:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return short_digest(file.read(min(length, size)))
