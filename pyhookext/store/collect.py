"""`hx.collect`."""

import contextlib
import itertools
import operator
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from pyhookext.arguments import float_dtype, whole_number
from pyhookext.checkpoints.formats.safetensors_files import DTYPES
from pyhookext.errors import InvalidTypeError, InvalidValueError, notify
from pyhookext.hooks.selection import Layers, select
from pyhookext.hooks.sites import parse_at
from pyhookext.monitor.channels import ChannelChooser, ChannelDim
from pyhookext.store.batches import Batch, Getter, read_batches
from pyhookext.store.fingerprints import weights_fingerprint
from pyhookext.store.folder import as_folder, claim, own_place, read_manifests, wait_for_ranks
from pyhookext.store.manifest import Manifest, Place, Recipe, dtype_name
from pyhookext.store.passes import Runner
from pyhookext.store.reading import Store, store_of
from pyhookext.store.resuming import catch_up
from pyhookext.store.splitting import Splitter
from pyhookext.store.writing import write_rest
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
    batch_dim: int | None = None,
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

    `stop_early=True` ends a pass once the chosen layers have run as often as in the first one.
    Where the samples lie in a layer's tensors is found by a trial pass, unless `batch_dim` says it.
    In a distributed job each rank passes its own batches, unless `all_ranks` is false.
    """
    named = dict(named_layers(model))
    chosen, ats = select(named, layers), parse_at(at, ("input", "output"))
    if not chosen:
        raise InvalidValueError("Expected at least one layer to collect, but found an empty list.")
    folder, place = as_folder(to), own_place() if all_ranks else Place(0, 1)
    dtype, shard_bytes = float_dtype(dtype), whole_number("shard_bytes", shard_bytes, 1)
    if dtype and dtype not in DTYPES.values():
        raise InvalidValueError(f"A store cannot hold {dtype}. Choose a dtype of 8 bits or more.")
    if stop_early not in (None, True, False):
        raise InvalidTypeError(f"Expected stop_early to be a bool, but found {stop_early!r}.")
    batch_dim = None if batch_dim is None else whole_number("batch_dim", batch_dim, 0)
    channels = None if channel_dim is None else ChannelChooser(channel_dim, named)
    unread = read_batches(model, batches, mask, ids, batch_dim or 0, place)
    runner = Runner(model, chosen, ats, stop_early)
    recipe = Recipe(
        layers=list(chosen),
        at=list(ats),
        dtype=dtype_name(dtype),
        mask=mask is not None,
        channel_dim=channel_dim,
        autocast=dtype_name(runner.autocast),
        weights=weights_fingerprint(model),
    )
    # Before the lock is taken: a loader's forked workers would inherit it, and outlive a kill.
    first = list(itertools.islice(unread, 1))
    if not first and place.ranks == 1:
        raise InvalidValueError(
            "Expected at least one batch, but found none. An iterator that has been read is empty."
        )
    with (
        runner.attached(),
        claim(folder, place, recipe, resume) as manifest,
        _counted(itertools.chain(first, unread), batches, progress and not place.rank) as counted,
    ):
        splitter = Splitter(runner, channels, batch_dim)
        catch_up(manifest, counted, splitter, dtype)
        write_rest(manifest, counted, splitter, dtype, shard_bytes)
    if place.ranks > 1:
        wait_for_ranks(folder, place.ranks)
    manifests = read_manifests(folder)
    if not runner.is_sharded:
        _compare_ranks(manifests)
    return store_of(folder, manifests)


@contextlib.contextmanager
def _counted(unread: Iterator[Batch], batches: Any, show: bool) -> Iterator[Iterator[Batch]]:
    """`unread`, with a progress bar if there is a terminal or a notebook to show it."""
    from rich import console, progress

    output = console.Console(stderr=True)
    if not (show and (output.is_terminal or output.is_jupyter)):
        yield unread
        return
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    bar = progress.Progress(*columns, console=output, refresh_per_second=2, redirect_stdout=False)
    total = operator.length_hint(batches) or None
    tracked: Any = bar.track(unread, total, description="Collecting")
    with bar, contextlib.closing(tracked):
        yield tracked


def _compare_ranks(manifests: list[Manifest]) -> None:
    if len({each.recipe.weights for each in manifests}) > 1:
        notify("The ranks had different weights or buffers. Load one checkpoint on all.")
    starts = [each.shards[0].data for each in manifests if each.shards]
    if len(set(starts)) < len(starts):
        notify(
            "Several ranks were given the same batches, so the store has their rows more than "
            "once. Give each rank its own share, for example with a DistributedSampler."
        )
