"""One rank's list of finished shards: a line of JSON for the recipe, then one for each shard.

Lines are only ever appended, so a shard costs the same however many came before it. A crash can
tear the last line only, which then does not count.
"""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pyhookext.errors import Error, InvalidValueError, type_name
from pyhookext.files import file_errors, replacing
from pyhookext.hooks.sites import Site

FORMAT, VERSION = "pyhookext.store", 1
MANIFEST = "manifest.jsonl"


class DamagedError(InvalidValueError, OSError):
    """A file of a store is not as it was written."""


class Place(NamedTuple):
    rank: int
    ranks: int


class Stream(NamedTuple):
    """The rows of one call of one site."""

    name: str
    at: str
    call: int


class Recipe(NamedTuple):
    """All that decides the rows, but for the data. The names appear in error messages."""

    layers: list[str]
    at: list[str]
    dtype: str | None
    mask: bool
    channel_dim: int | str | None
    autocast: str | None
    weights: str


class Part(NamedTuple):
    """What one shard holds of one stream. `shape` is a row's, or None if the rows differ."""

    rows: int
    shape: tuple[int, ...] | None
    dtype: torch.dtype
    masked: bool
    overflows: int


class Shard(NamedTuple):
    number: int
    batches: int
    # Digests of those batches and of the file's header, and the file's size.
    data: str
    header: str
    size: int
    parts: dict[Stream, Part]
    # The sites that have been found unfit to be stored, each with the reason.
    skipped: dict[Site, str]


@dataclass
class Manifest:
    folder: Path
    place: Place
    recipe: Recipe
    shards: list[Shard] = field(default_factory=list)
    finished: bool = False
    # Where the last whole line ends, and how many shards the file lists.
    length: int = 0
    listed: int = 0

    def shard_path(self, number: int) -> Path:
        return self.folder / f"shard-{number:06}.safetensors"

    def begin(self) -> None:
        """Write the first line, unless it is there."""
        if not self.length:
            line = _line(
                format=FORMAT, version=VERSION, **self.place._asdict(), **self.recipe._asdict()
            )
            with replacing(self.folder / MANIFEST) as temporary:
                temporary.write_bytes(line)
            self.length = len(line)

    def add(self, shard: Shard) -> None:
        """On disk only, so that a long run does not grow."""
        if shard.number > self.listed:
            raise OSError(f"shard {self.listed} was not written")
        parts = [
            {**stream._asdict(), **part._asdict(), "dtype": dtype_name(part.dtype)}
            for stream, part in shard.parts.items()
        ]
        skipped = [[*site, reason] for site, reason in shard.skipped.items()]
        self._append(_line(**{**shard._asdict(), "parts": parts, "skipped": skipped}))
        self.listed = max(self.listed, shard.number + 1)

    def finish(self) -> None:
        if not self.finished:
            with file_errors("write", self.folder / MANIFEST):
                self.begin()
                self._append(_line(finished=True))
            self.finished = True

    def _append(self, line: bytes) -> None:
        with (self.folder / MANIFEST).open("r+b") as file:
            file.truncate(self.length)
            file.seek(self.length)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self.length += len(line)


def dtype_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def read_manifest(folder: Path) -> Manifest | None:
    """None if that rank has finished nothing yet."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    with file_errors("read", path):
        *lines, _torn = path.read_bytes().split(b"\n")
    number = 0
    try:
        manifest = _from_first_line(folder, json.loads(lines[0]))
        for number in range(1, len(lines)):
            _take_line(manifest, json.loads(lines[number]))
    except Error:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedError(
            f"Line {number + 1} of {path} is damaged ({type_name(error)}: {error}). Restore the "
            f"file, or delete {folder} and run the same collect call again."
        ) from error
    manifest.length, manifest.listed = sum(len(line) + 1 for line in lines), len(manifest.shards)
    return manifest if manifest.shards or manifest.finished else None


def _line(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _from_first_line(folder: Path, line: dict[str, Any]) -> Manifest:
    if line["format"] != FORMAT:
        raise ValueError(f"expected the format {FORMAT!r}, found {line['format']!r}")
    if line["version"] != VERSION:
        raise InvalidValueError(
            f"Expected a store of format version {VERSION}, but {folder / MANIFEST} has version "
            f"{line['version']!r}. Upgrade pyhookext."
        )
    recipe = Recipe(*(line[name] for name in Recipe._fields))
    if not recipe.at or not all(isinstance(each, str) for each in recipe.layers + recipe.at):
        raise ValueError("expected lists of layers and of at")
    return Manifest(folder, Place(_count(line["rank"]), _count(line["ranks"])), recipe)


def _take_line(manifest: Manifest, line: dict[str, Any]) -> None:
    if line.get("finished") is True:
        manifest.finished = True
        return
    shard = Shard(
        _count(line["number"]),
        _count(line["batches"]),
        str(line["data"]),
        str(line["header"]),
        _count(line["size"]),
        dict(map(_part, line["parts"])),
        {(str(name), str(at)): str(reason) for name, at, reason in line["skipped"]},
    )
    if shard.number > len(manifest.shards):
        raise ValueError(f"expected shard {len(manifest.shards)}, found {shard.number}")
    # A shard that was made anew has a second line.
    manifest.shards[shard.number : shard.number + 1] = [shard]


def _part(entry: dict[str, Any]) -> tuple[Stream, Part]:
    dtype = vars(torch).get(entry["dtype"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"expected a dtype, found {entry['dtype']!r}")
    shape = None if entry["shape"] is None else tuple(map(_count, entry["shape"]))
    part = Part(
        _count(entry["rows"]), shape, dtype, bool(entry["masked"]), _count(entry["overflows"])
    )
    return Stream(str(entry["name"]), str(entry["at"]), _count(entry["call"])), part


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**48:
        raise ValueError(f"expected a count, found {value!r}")
    return value
