"""`hx.collect`."""

import contextlib
import itertools
import operator
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from pyhookext.arguments import float_dtype, whole_number
from pyhookext.errors import InvalidValueError, Notice
from pyhookext.hooks.selection import Layers, select
from pyhookext.hooks.sites import parse_at
from pyhookext.monitor.channels import ChannelChooser, ChannelDim
from pyhookext.store.cutting import Cutter
from pyhookext.store.feed import Batch, Feed, Getter
from pyhookext.store.fingerprints import weights_fingerprint
from pyhookext.store.folder import as_folder, claim, own_place, read_manifests, wait_for_ranks
from pyhookext.store.manifest import Manifest, Recipe, dtype_name
from pyhookext.store.reading import Store, store_of
from pyhookext.store.running import Runner
from pyhookext.store.writer import Writer
from pyhookext.wrappers import named_layers


def collect(
    model: nn.Module,
    batches: Iterable[Any],
    layers: Layers,
    to: str | os.PathLike[str] = "acts/",
    *,
    at: str | Iterable[str] = "output",
    dtype: torch.dtype | None = None,
    mask: Getter = None,
    resume: bool = True,
    ids: Getter = None,
    channel_dim: ChannelDim = "auto",
    stop_early: bool | None = None,
    shard_bytes: int = 2**26,
    all_ranks: bool = True,
    progress: bool = True,
) -> Store:
    """Run the model over a data set, and write the chosen layers' activations to a folder.

        store = hx.collect(model, loader, "h.3", to="acts/", mask="attention_mask")
        for rows in store.batches("h.3", 4096, shuffle=True): ...

    A batch is a tensor, a dict of keyword arguments, or a tuple whose first item is the input. A
    row is a sample, or with a `mask` a kept token. `mask` and `ids`, the samples' indices, are keys
    of the batch or functions of it. After a crash the same call goes on where it stopped.

    A pass ends after the last chosen layer if the model's source shows that no later call can
    come. `stop_early=True` trusts the first batch for that, and `False` runs whole passes.
    In a distributed job each rank passes its own batches, unless `all_ranks` is false.
    """
    named = dict(named_layers(model))
    chosen, ats = select(named, layers), parse_at(at, ("input", "output"))
    if not chosen:
        raise InvalidValueError("Expected at least one layer to collect, but found an empty list.")
    folder, place = as_folder(to), own_place(all_ranks)
    dtype, shard_bytes = float_dtype(dtype), whole_number("shard_bytes", shard_bytes, 1)
    channels = None if channel_dim is None else ChannelChooser(channel_dim, named)
    feed = iter(Feed(model, batches, mask, ids, place))
    runner = Runner(model, chosen, ats, stop_early)
    recipe = Recipe(
        layers=list(chosen),
        at=list(ats),
        dtype=dtype_name(dtype),
        mask=mask is not None,
        channel_dim=channel_dim,
        autocast=dtype_name(_autocast_dtype(runner.device)),
        weights=weights_fingerprint(model),
    )
    # Before the lock is taken: a loader's forked workers would inherit it, and outlive a kill.
    first = list(itertools.islice(feed, 1))
    if not first and place.ranks == 1:
        raise InvalidValueError(
            "Expected at least one batch, but found none. An iterator that has been read is empty."
        )
    with (
        runner.attached(),
        claim(folder, place, recipe, resume) as manifest,
        _counted(itertools.chain(first, feed), batches, progress and not place.rank) as counted,
    ):
        cutter = Cutter(runner.sites, chosen, channels, manifest.shards)
        Writer(manifest, runner, cutter, dtype, shard_bytes).write_all(counted)
    if place.ranks > 1:
        wait_for_ranks(folder, place.ranks)
    manifests = read_manifests(folder)
    if not runner.is_sharded:
        _compare_ranks(manifests)
    return store_of(folder, manifests)


def _autocast_dtype(device: torch.device | None) -> torch.dtype | None:
    kind = "cpu" if device is None else device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


@contextlib.contextmanager
def _counted(feed: Iterator[Batch], batches: Any, show: bool) -> Iterator[Iterator[Batch]]:
    """`feed`, with a progress bar if there is a terminal or a notebook to show it."""
    from rich import console, progress

    output = console.Console(stderr=True)
    if not (show and (output.is_terminal or output.is_jupyter)):
        yield feed
        return
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    with progress.Progress(
        *columns, console=output, refresh_per_second=2, redirect_stdout=False
    ) as bar:
        task = bar.add_task("Collecting", total=operator.length_hint(batches) or None)

        def advancing() -> Iterator[Batch]:
            for batch in feed:
                yield batch
                bar.advance(task)

        yield advancing()


def _compare_ranks(manifests: list[Manifest]) -> None:
    if len({each.recipe.weights for each in manifests}) > 1:
        warnings.warn(
            "The ranks collected with different weights or buffers. Load one checkpoint on all.",
            Notice,
            stacklevel=3,
        )
    starts = [each.shards[0].data for each in manifests if each.shards]
    if len(set(starts)) < len(starts):
        warnings.warn(
            "Several ranks were given the same batches, so the store has their rows more than "
            "once. Give each rank its own share, for example with a DistributedSampler.",
            Notice,
            stacklevel=3,
        )
