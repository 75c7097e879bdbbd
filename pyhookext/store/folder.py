"""The store's folder. Each rank has a folder of its own in it, and holds a lock while it writes."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.files import FileError, file_errors
from pyhookext.ranks import rank_and_count
from pyhookext.store.manifest import ELSEWHERE, MANIFEST, Manifest, Place, Recipe, read_manifest
from pyhookext.text import listed

_RANK_FOLDER = re.compile(r"rank-\d{5,}")
# What `files.replacing` and safetensors leave when they are killed.
_TEMPORARY = re.compile(r"\.(shard-|manifest\.).*\.(tmp|data)|\.tmp\w{6}")
_SYSTEM_FILES = {".DS_Store", "lost+found"}
# How long a rank that is done waits for one that is not writing.
_PATIENCE_SECONDS = 60.0


class BusyError(FileError):
    """Another process is writing the store."""


def as_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"Expected the path of a folder, but found {type_name(path)}.")
    return Path(path).expanduser().absolute()


def own_place() -> Place:
    # torchrun sets these, whether or not the program makes a process group.
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    is_set = rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks)
    in_group = Place(*rank_and_count())
    return Place(int(rank), int(ranks)) if is_set and in_group.ranks == 1 else in_group


def read_manifests(folder: Path) -> list[Manifest]:
    """Of the ranks that have finished anything, in their order."""
    with file_errors("read", folder):
        names = sorted(filter(_RANK_FOLDER.fullmatch, os.listdir(folder)))
    manifests = [each for name in names if (each := read_manifest(folder / name))]
    for each in manifests:
        rank, ranks = each.place
        if rank >= ranks or each.folder != _rank_folder(folder, rank):
            raise InvalidValueError(f"{each.folder} holds rank {rank} of {ranks}. Move it back.")
        if difference := manifests[0].difference(each.place, each.recipe):
            raise InvalidValueError(
                f"Expected the ranks of one run in {folder}, but {manifests[0].folder.name} was "
                f"collected with {difference} as {each.folder.name} was. {ELSEWHERE}"
            )
    return manifests


@contextlib.contextmanager
def claim(folder: Path, place: Place, recipe: Recipe, resume: bool) -> Iterator[Manifest]:
    """This rank's manifest, old or new, which no one else can write meanwhile."""
    import filelock

    own = _rank_folder(folder, place.rank)
    with contextlib.ExitStack() as stack:
        with file_errors("write", folder):
            folder.mkdir(parents=True, exist_ok=True)
            _refuse_other_files(folder)
            # Before the lock too, so that a refused call leaves nothing behind.
            _own_manifest(folder, place, recipe, resume)
            own.mkdir(exist_ok=True)
            try:
                # The system releases it when its process dies. A waiting rank holds it briefly.
                stack.enter_context(filelock.FileLock(own / "lock", timeout=0.5))
            except filelock.Timeout:
                raise BusyError(
                    f"Another process is collecting into {folder} as rank {place.rank}. Wait for "
                    "it, or choose another folder."
                ) from None
            for name in filter(_TEMPORARY.fullmatch, os.listdir(own)):
                (shutil.rmtree if (own / name).is_dir() else os.unlink)(own / name)
        yield _own_manifest(folder, place, recipe, resume)


def wait_for_ranks(folder: Path, ranks: int) -> None:
    """Until each has finished or seems to be gone. A barrier would time out on uneven shares."""
    import filelock

    idle = 0.0
    for own in (_rank_folder(folder, rank) for rank in range(ranks)):
        while True:
            if own.is_dir():
                start = time.monotonic()
                # This waits for as long as that rank writes.
                with file_errors("read", own), filelock.FileLock(own / "lock"):
                    idle = 0.0 if time.monotonic() - start > 1 else idle
            if idle > _PATIENCE_SECONDS or getattr(read_manifest(own), "finished", False):
                break
            time.sleep(pause := min(0.02 + idle / 2, 1.0))
            idle += pause


def _rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05}"


def _refuse_other_files(folder: Path) -> None:
    """Files that were put beside a store do no harm, but a new store needs an empty folder."""
    names = set(os.listdir(folder)) - _SYSTEM_FILES
    ranks = {x for x in names if _RANK_FOLDER.fullmatch(x) and (folder / x).is_dir()}
    inside = {x: set(os.listdir(folder / x)) - {"lock", *_SYSTEM_FILES} for x in ranks}
    others = set() if any(MANIFEST in each for each in inside.values()) else names - ranks
    for rank, files in inside.items():
        if MANIFEST not in files:
            others |= {f"{rank}/{name}" for name in files if not _TEMPORARY.fullmatch(name)}
    if others:
        raise InvalidValueError(
            f"Expected {folder} to be empty or to hold a store with its {MANIFEST}, but found "
            f"{listed(sorted(others), 3)}. Choose a new folder."
        )


def _own_manifest(folder: Path, place: Place, recipe: Recipe, resume: bool) -> Manifest:
    manifests = read_manifests(folder)
    own = next((each for each in manifests if each.place.rank == place.rank), None)
    if own and not resume:
        raise InvalidValueError(
            f"Expected no store in {folder} with resume=False, but found one. {ELSEWHERE}"
        )
    for earlier in [own] if own else manifests[:1]:
        if difference := earlier.difference(place, recipe):
            raise earlier.refusal(f"it was collected with {difference}")
    return own or Manifest(_rank_folder(folder, place.rank), place, recipe)
