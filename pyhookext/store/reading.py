"""`hx.open_store` and the `Store` that it returns."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from pyhookext.arguments import whole_number
from pyhookext.buffers.gathering import AmbiguousError
from pyhookext.errors import InvalidValueError, NoDataError, notify, suggestion
from pyhookext.files import MissingFileError
from pyhookext.hooks.sites import Site
from pyhookext.statistics.stats import Stats
from pyhookext.store.folder import as_folder, read_manifests
from pyhookext.store.manifest import Manifest, Stream
from pyhookext.store.rows import BUFFER_BYTES, Maps, Rows
from pyhookext.store.shards import IndexedRows, StreamReader
from pyhookext.text import listed


class Store(Mapping[str, Rows]):
    """From layer name to its rows, as they were when the store was opened."""

    def __init__(self, folder: Path, manifests: list[Manifest]) -> None:
        self.path, self._recipe, self._at = folder, manifests[0].recipe, manifests[0].recipe.at[0]
        # Whether every rank has come to the end of its batches.
        self.finished = sum(each.finished for each in manifests) == manifests[0].place.ranks
        self._shards = [(each.shard_path(x.number), x) for each in manifests for x in each.shards]
        self._skipped = {site: why for _, x in self._shards for site, why in x.skipped.items()}
        self._maps, self._rows = Maps(), dict[Stream, Rows]()
        self._streams: dict[Site, list[Stream]] = {}
        for stream in dict.fromkeys(stream for _, each in self._shards for stream in each.parts):
            if stream[:2] not in self._skipped:
                self._streams.setdefault(stream[:2], []).append(stream)

    def at(self, at: str) -> "Store":
        """The mapping for another of the collected `at`."""
        if at not in (known := self._recipe.at):
            raise NoDataError(f"{at!r} was not collected, only {listed(known)}. Add it to at=.")
        other = copy.copy(self)
        other._at = at
        return other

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
        streams = sorted(self._streams[name, self._at])
        for stream in set(streams) - self._rows.keys():
            readers = [
                StreamReader(path, x, stream) for path, x in self._shards if stream in x.parts
            ]
            self._rows[stream] = Rows(name, readers, self._maps)
        return [self._rows[stream] for stream in streams]

    def batches(self, name: str | Sequence[str], batch_size: int, **options: Any) -> Iterator[Any]:
        """Every row once: `store.batches("h.3", 4096, shuffle=True, seed=0)`.

        A list of names gives tuples, in which the same row of each layer has the same place. The
        other options are `drop_last`, `indices` and `buffer_bytes`, as in `Rows.batches`.
        """
        if not isinstance(name, list | tuple):
            return self[name].batches(batch_size, **options)  # type: ignore[index]
        layers = [self[each] for each in name]
        if len({(len(each), each.masked) for each in layers}) != 1:
            raise _unlike(name)
        indices, total = options.pop("indices", False), options.get("buffer_bytes", BUFFER_BYTES)
        options["buffer_bytes"] = -(-whole_number("buffer_bytes", total, 1) // len(layers))

        def joined(first: IndexedRows, *others: IndexedRows) -> Any:
            pairs = (pair for each in others for pair in zip(first[1:], each[1:], strict=True))
            if not all(x is None or y is None or torch.equal(x, y) for x, y in pairs):
                raise _unlike(name)
            rows = first.rows, *(each.rows for each in others)
            return first._replace(rows=rows) if indices else rows

        return map(joined, *(each.batches(batch_size, indices=True, **options) for each in layers))

    def stats(self, name: str) -> Stats:
        """What was gathered while collecting, with `channels`. No row is read."""
        return self[name].stats()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name, self._at) in self._streams

    def __iter__(self) -> Iterator[str]:
        return (name for name, at in self._streams if at == self._at)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        state = "" if self.finished else ", unfinished"
        return f"<Store in {str(self.path)!r}{state}, with the {self._at} of {listed(self, 6)}>"

    def _reason(self, name: str) -> str:
        if reason := self._skipped.get((str(name), self._at)):
            return f"it was left out. {reason}"
        if name in self._recipe.layers:
            return "the layer did not run, or gave no tensor, in any stored batch."
        return f"it was not collected. {suggestion(str(name), self)}"


def _unlike(names: Sequence[str]) -> InvalidValueError:
    return InvalidValueError(
        f"Expected at least one layer, and the same samples and tokens in each, but found {names}."
    )


def store_of(folder: Path, manifests: list[Manifest]) -> Store:
    if not manifests:
        raise MissingFileError(
            f"Expected a store in {folder}, but found no finished shard. Pass the folder that "
            "collect was given as to=."
        )
    store = Store(folder, manifests)
    if not store.finished:
        done, ranks = sum(each.finished for each in manifests), manifests[0].place.ranks
        detail = f" ({done} of {ranks} ranks are done)" if ranks > 1 else ""
        notify(
            f"The store in {folder} is unfinished{detail}, so it has only some of its rows. "
            "Unless collect is still running, run the same call again."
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
