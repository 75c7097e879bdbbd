"""One rank's list of finished shards: a line of JSON for the recipe, then one for each shard.

Lines are only ever appended, so a shard costs the same however many came before it. A crash can
tear the last line only, which then does not count.
"""

import functools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pyhookext.errors import Error, InvalidValueError, type_name
from pyhookext.files import file_errors, replacing
from pyhookext.hooks.sites import Site
from pyhookext.record.codec import check_version, natural
from pyhookext.text import counted, listed

FORMAT, VERSION = "pyhookext.store", 2
MANIFEST = "manifest.jsonl"
ELSEWHERE = "Collect into another folder, or delete this one to start again."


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

    def __str__(self) -> str:
        return f"the {self.at} of {self.name!r}"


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
    # The version of the file, if there is one, and where its last whole line ends.
    version: int | None = None
    length: int = 0

    def shard_path(self, number: int) -> Path:
        return self.folder / f"shard-{number:06}.safetensors"

    def difference(self, place: Place, recipe: Recipe) -> str | None:
        """What it was collected with, if that is not what the arguments say."""
        old = self.recipe
        if self.place.ranks != place.ranks:
            return f"{counted(self.place.ranks, 'rank')}, not with {place.ranks}"
        # The ranks of a sharded model have different weights.
        fields = (x for x in Recipe._fields if x != "weights" or place == self.place)
        name = next((x for x in fields if getattr(old, x) != getattr(recipe, x)), None)
        return name and {
            "layers": f"the layers {listed(old.layers)}, not with {listed(recipe.layers)}",
            "mask": "a mask, not without one" if old.mask else "no mask, not with one",
            "weights": "other weights than the model has now",
        }.get(name, f"{name}={getattr(old, name)!r}, not with {getattr(recipe, name)!r}")

    def refusal(self, reason: str) -> InvalidValueError:
        return InvalidValueError(f"Cannot resume {self.folder.parent}: {reason}. {ELSEWHERE}")

    def begin(self) -> None:
        """Write the first line, or raise its version before the store gets newer shards."""
        if self.version != VERSION:
            path, settings = self.folder / MANIFEST, self.place._asdict() | self.recipe._asdict()
            rest = path.read_bytes()[: self.length].partition(b"\n")[2] if self.length else b""
            text = _line(format=FORMAT, version=VERSION, **settings) + rest
            with replacing(path) as temporary:
                temporary.write_bytes(text)
            self.version, self.length = VERSION, len(text)

    def add(self, shard: Shard) -> Shard:
        """On disk only, so that a long run does not grow."""
        parts = [
            {**stream._asdict(), **part._asdict(), "dtype": dtype_name(part.dtype)}
            for stream, part in shard.parts.items()
        ]
        skipped = [[*site, reason] for site, reason in shard.skipped.items()]
        self._append(_line(**{**shard._asdict(), "parts": parts, "skipped": skipped}))
        return shard

    def finish(self) -> None:
        if not self.finished:
            self._append(_line(finished=True))
            self.finished = True

    def _append(self, line: bytes) -> None:
        with file_errors("write", self.folder / MANIFEST):
            self.begin()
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
            if lines[number].strip():
                _take_line(manifest, json.loads(lines[number]))
    except Error:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedError(
            f"Line {number + 1} of {path} is damaged ({type_name(error)}: {error}). Restore the "
            f"file, or delete {folder} and run the same collect call again."
        ) from error
    manifest.length = sum(len(line) + 1 for line in lines)
    return manifest if manifest.shards or manifest.finished else None


def _line(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _from_first_line(folder: Path, line: dict[str, Any]) -> Manifest:
    if line["format"] != FORMAT:
        raise ValueError(f"expected the format {FORMAT!r}, found {line['format']!r}")
    check_version(line["version"], VERSION, str(folder / MANIFEST))
    recipe = Recipe(*(line[name] for name in Recipe._fields))
    if not recipe.at or not all(isinstance(each, str) for each in recipe.layers + recipe.at):
        raise ValueError("expected lists of layers and of at")
    place = Place(natural(line["rank"]), natural(line["ranks"]))
    return Manifest(folder, place, recipe, version=line["version"])


def _take_line(manifest: Manifest, line: dict[str, Any]) -> None:
    if line.get("finished") is True:
        manifest.finished = True
        return
    number, batches, size = (natural(line[key]) for key in ("number", "batches", "size"))
    skipped = {(str(name), str(at)): str(reason) for name, at, reason in line["skipped"]}
    parts = dict(map(_part, line["parts"]))
    shard = Shard(number, batches, str(line["data"]), str(line["header"]), size, parts, skipped)
    if shard.number > len(manifest.shards):
        raise ValueError(f"expected shard {len(manifest.shards)}, found {shard.number}")
    # A shard that was made anew has a second line.
    manifest.shards[shard.number : shard.number + 1] = [shard]


def _part(entry: dict[str, Any]) -> tuple[Stream, Part]:
    shape = None if entry["shape"] is None else tuple(entry["shape"])
    part = _checked_part(entry["rows"], shape, entry["dtype"], entry["masked"], entry["overflows"])
    return Stream(str(entry["name"]), str(entry["at"]), natural(entry["call"])), part


# Most layers of a shard have the same.
@functools.lru_cache(typed=True)
def _checked_part(rows: Any, shape: Any, name: Any, masked: Any, overflows: Any) -> Part:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"expected a dtype, found {name!r}")
    shape = shape and tuple(map(natural, shape))
    return Part(natural(rows), shape, dtype, bool(masked), natural(overflows))
