"""`hx.open_store` and the `Store` that it returns."""

import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pyhookext.buffers.gathering import AmbiguousError
from pyhookext.errors import NoDataError, Notice, suggestion
from pyhookext.files import MissingFileError
from pyhookext.hooks.sites import Site
from pyhookext.statistics.stats import Stats
from pyhookext.store.folder import as_folder, read_manifests
from pyhookext.store.manifest import Manifest
from pyhookext.store.rows import Maps, Rows
from pyhookext.store.shards import Location
from pyhookext.text import listed


class _Catalogue:
    """What the manifests of all ranks list together."""

    def __init__(self, folder: Path, manifests: list[Manifest]) -> None:
        self.folder, self.recipe = folder, manifests[0].recipe
        self.finished = sum(each.finished for each in manifests) == manifests[0].place.ranks
        self.skipped: dict[Site, str] = {}
        found: dict[Site, dict[int, list[Location]]] = {}
        for manifest in manifests:
            for shard in manifest.shards:
                self.skipped.update(shard.skipped)
                path = manifest.shard_path(shard.number)
                for stream, part in shard.parts.items():
                    locations = found.setdefault(stream[:2], {}).setdefault(stream.call, [])
                    locations.append(Location(path, shard.header, shard.size, stream, part))
        maps = Maps()
        self.calls = {
            site: [Rows(calls[number], maps) for number in sorted(calls)]
            for site, calls in found.items()
            if site not in self.skipped
        }


class Store(Mapping[str, Rows]):
    """From layer name to its rows, as they were when the store was opened."""

    def __init__(self, catalogue: _Catalogue, at: str) -> None:
        self._catalogue, self._at = catalogue, at
        self.path = catalogue.folder
        # Whether every rank has come to the end of its batches.
        self.finished = catalogue.finished

    def at(self, at: str) -> "Store":
        """The mapping for another of the collected `at`."""
        if at not in (known := self._catalogue.recipe.at):
            raise NoDataError(f"{at!r} was not collected, only {listed(known)}. Add it to at=.")
        return Store(self._catalogue, at)

    def __getitem__(self, name: str) -> Rows:
        calls = self.calls(name)
        if len(calls) > 1:
            raise AmbiguousError(
                f"Expected {name!r} to run once in a pass, but it ran up to {len(calls)} times. "
                f"store.calls({name!r}) has the rows of each call, with their batches and stats."
            )
        return calls[0]

    def calls(self, name: str) -> list[Rows]:
        """The rows of a layer's first call in each pass, of its second, and so on."""
        if name not in self:
            raise NoDataError(f"No {self._at} for {name!r}: {self._reason(name)}")
        return list(self._catalogue.calls[name, self._at])

    def batches(self, name: str, batch_size: int, **options: Any) -> Iterator[Any]:
        """Every row once: `store.batches("h.3", 4096, shuffle=True, seed=0)`.

        The other options are `drop_last`, `indices` and `buffer_bytes`, as in `Rows.batches`.
        """
        return self[name].batches(batch_size, **options)

    def stats(self, name: str) -> Stats:
        """What was gathered while collecting, with `channels`. No row is read."""
        return self[name].stats()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name, self._at) in self._catalogue.calls

    def __iter__(self) -> Iterator[str]:
        return (name for name, at in self._catalogue.calls if at == self._at)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        state = "" if self.finished else ", unfinished"
        return f"<Store in {str(self.path)!r}{state}, with the {self._at} of {listed(self, 6)}>"

    def _reason(self, name: str) -> str:
        if reason := self._catalogue.skipped.get((str(name), self._at)):
            return f"it was left out. {reason}"
        if name in self._catalogue.recipe.layers:
            return "the layer did not run, or gave no tensor, in any stored batch."
        return f"it was not collected. {suggestion(str(name), self)}"


def store_of(folder: Path, manifests: list[Manifest]) -> Store:
    if not manifests:
        raise MissingFileError(
            f"Expected a store in {folder}, but found no finished shard. Pass the folder that "
            "collect was given as to=."
        )
    store = Store(_Catalogue(folder, manifests), manifests[0].recipe.at[0])
    if not store.finished:
        done, ranks = sum(each.finished for each in manifests), manifests[0].place.ranks
        detail = f" ({done} of {ranks} ranks are done)" if ranks > 1 else ""
        warnings.warn(
            f"The store in {folder} is unfinished{detail}, so it has only some of its rows. "
            "Unless collect is still running, run the same call again.",
            Notice,
            stacklevel=3,
        )
    return store


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open what `collect` wrote.

        store = hx.open_store("acts/")
        store["h.3"][0], store["h.3"].samples, store.stats("h.3").channels.absmax

    An unfinished store opens with a warning, and has the rows of its finished shards.
    """
    folder = as_folder(path)
    return store_of(folder, read_manifests(folder))
