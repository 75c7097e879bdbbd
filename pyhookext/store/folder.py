"""The store's folder. Each rank has a folder of its own in it, and holds a lock while it writes."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.files import FileError, file_errors
from pyhookext.store.manifest import MANIFEST, Manifest, Place, Recipe, read_manifest
from pyhookext.text import counted, listed

_RANK_FOLDER = re.compile(r"rank-\d{5,}")
_LOCK = "lock"
# What `files.replacing` and safetensors leave when they are killed.
_TEMPORARY = re.compile(r"\.(shard-|manifest\.).*\.(tmp|data)|\.tmp\w{6}")
_SYSTEM_FILES = (".DS_Store", "lost+found")
# How long a rank that is done waits for one that is not writing.
_PATIENCE_SECONDS = 60.0

ELSEWHERE = "Collect into another folder, or delete this one to start again."


class BusyError(FileError):
    """Another process is writing the store."""


def as_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"Expected the path of a folder, but found {type_name(path)}.")
    return Path(path).expanduser().absolute()


def own_place(all_ranks: bool) -> Place:
    if all_ranks and torch.distributed.is_available() and torch.distributed.is_initialized():
        return Place(torch.distributed.get_rank(), torch.distributed.get_world_size())
    # torchrun sets these, whether or not the program makes a process group.
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if all_ranks and rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks):
        return Place(int(rank), int(ranks))
    return Place(0, 1)


def read_manifests(folder: Path) -> list[Manifest]:
    """Of the ranks that have finished anything, in their order."""
    with file_errors("read", folder):
        names = sorted(filter(_RANK_FOLDER.fullmatch, os.listdir(folder)))
    manifests = [each for name in names if (each := read_manifest(folder / name))]
    for each in manifests:
        rank, ranks = each.place
        if rank >= ranks or each.folder != _rank_folder(folder, rank):
            raise InvalidValueError(f"{each.folder} holds rank {rank} of {ranks}. Move it back.")
        if difference := _difference(manifests[0], ranks, each.recipe, own=False):
            raise InvalidValueError(
                f"Expected the ranks of one run in {folder}, but {manifests[0].folder.name} was "
                f"collected with {difference} as {each.folder.name} was. {ELSEWHERE}"
            )
    return manifests


@contextlib.contextmanager
def claim(folder: Path, place: Place, recipe: Recipe, resume: bool) -> Iterator[Manifest]:
    """This rank's manifest, old or new, which no one else can write meanwhile."""
    own = _rank_folder(folder, place.rank)
    with file_errors("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_other_files(folder)
        # Before the lock too, so that a refused call leaves nothing behind.
        _earlier_manifest(folder, place, recipe, resume)
        own.mkdir(exist_ok=True)
        # A rank that waits for this one takes the lock for a moment now and then.
        lock = _take_lock(own, seconds=0.5)
    if lock is None:
        raise BusyError(
            f"Another process is collecting into {folder} as rank {place.rank}. Wait for it, or "
            "choose another folder."
        )
    try:
        manifest = _earlier_manifest(folder, place, recipe, resume)
        with file_errors("write", own):
            for name in filter(_TEMPORARY.fullmatch, os.listdir(own)):
                (shutil.rmtree if name.endswith(".data") else os.unlink)(own / name)
        yield manifest or Manifest(own, place, recipe)
    finally:
        lock.release()


def wait_for_ranks(folder: Path, ranks: int) -> None:
    """Until each has finished or seems to be gone. A barrier would time out on uneven shares."""
    awaited = [_rank_folder(folder, rank) for rank in range(ranks)]
    pause, last_sign = 0.02, time.monotonic()
    while awaited and time.monotonic() - last_sign < _PATIENCE_SECONDS:
        writing = [each for each in awaited if _is_locked(each)]
        awaited = [each for each in awaited if each in writing or not _is_finished(each)]
        if writing:
            last_sign = time.monotonic()
        if awaited:
            time.sleep(pause := min(pause * 1.5, 1.0))


def _rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05}"


def _take_lock(own: Path, seconds: float) -> Any:
    """None if it is taken. The system releases it when its process dies."""
    import filelock

    lock = filelock.FileLock(own / _LOCK)
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        return None
    return lock


def _is_locked(own: Path) -> bool:
    if not own.is_dir():
        return False
    with file_errors("read", own):
        lock = _take_lock(own, seconds=0)
    if lock is not None:
        lock.release()
    return lock is None


def _is_finished(own: Path) -> bool:
    manifest = read_manifest(own)
    return manifest is not None and manifest.finished


def _refuse_other_files(folder: Path) -> None:
    """Files that were put beside a store do no harm, but a new store needs an empty folder."""
    others, is_store = [], False
    for name in sorted(os.listdir(folder)):
        if _RANK_FOLDER.fullmatch(name) and (folder / name).is_dir():
            inside = [x for x in os.listdir(folder / name) if not _TEMPORARY.fullmatch(x)]
            if (folder / name / MANIFEST).exists():
                is_store = True
            elif left := set(inside) - {_LOCK, *_SYSTEM_FILES}:
                raise InvalidValueError(
                    f"Expected {MANIFEST} in {folder / name}, but found only "
                    f"{listed(sorted(left), 3)}. {ELSEWHERE}"
                )
        elif name not in _SYSTEM_FILES:
            others.append(name)
    if others and not is_store:
        raise InvalidValueError(
            f"Expected {folder} to be empty or to hold a store, but found {listed(others, 3)}. "
            "Choose a new folder."
        )


def _earlier_manifest(folder: Path, place: Place, recipe: Recipe, resume: bool) -> Manifest | None:
    manifests = read_manifests(folder)
    own = next((each for each in manifests if each.place.rank == place.rank), None)
    if own and not resume:
        raise InvalidValueError(
            f"Expected no store in {folder} with resume=False, but found one. {ELSEWHERE}"
        )
    for earlier in [own] if own else manifests[:1]:
        if difference := _difference(earlier, place.ranks, recipe, own=earlier is own):
            raise InvalidValueError(
                f"Cannot resume {folder}: it was collected with {difference}. {ELSEWHERE}"
            )
    return own


def _difference(earlier: Manifest, ranks: int, recipe: Recipe, *, own: bool) -> str | None:
    if earlier.place.ranks != ranks:
        return f"{counted(earlier.place.ranks, 'rank')}, not with {ranks}"
    for name, old, new in zip(Recipe._fields, earlier.recipe, recipe, strict=True):
        if old == new:
            continue
        if name == "layers":
            return f"the layers {listed(earlier.recipe.layers)}, not with {listed(recipe.layers)}"
        if name == "mask":
            return "a mask, not without one" if old else "no mask, not with one"
        if name != "weights":
            return f"{name}={old!r}, not with {new!r}"
        # The ranks of a sharded model have different weights.
        if own:
            return "other weights than the model has now"
    return None
