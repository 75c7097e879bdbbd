"""Puts the calls and shards of one pass back together."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pyhookext.buffers.sink import Stored
from pyhookext.errors import InvalidValueError, NoDataError
from pyhookext.hooks.passes import Split


class AmbiguousError(InvalidValueError):
    """A site has several tensors where one was asked for."""


def by_call(stored: Iterable[Stored]) -> list[list[Stored]]:
    """The shards of each call. A call that left nothing, having got no gradient, has none."""
    stored = list(stored)
    count = max((each.call.counter or [1])[0] for each in stored) if stored else 0
    calls: list[list[Stored]] = [[] for _ in range(count)]
    for each in stored:
        calls[each.call.number].append(each)
    return calls


def pick(name: str, count: int, call: int | None) -> int:
    """The index of the wanted one among `count` calls."""
    if call is None and count > 1:
        raise AmbiguousError(
            f"Expected {name!r} to run once in a pass, but it ran {count} times. Use "
            f"calls({name!r}) for all of them, or pass call= to shards, local or recent."
        )
    if call is not None and not (isinstance(call, int) and -count <= call < count):
        raise NoDataError(f"{name!r} has no call {call!r}: it ran {count} times in that pass.")
    return call or 0


def read_shards(stored: list[Stored]) -> list[Tensor | None]:
    split = stored[0].call.split if stored else None
    shards: list[Tensor | None] = [None] * (split.shards if split else 1)
    for call, buffer in stored:
        shards[call.shard] = buffer.read(call.during.serial)
    return shards


def read_whole(name: str, stored: list[Stored]) -> Tensor | None:
    shards, split = read_shards(stored), stored[0].call.split if stored else None
    if split is None:
        return shards[0]
    present = [each for each in shards if each is not None]
    if len(present) < len(shards):
        raise AmbiguousError(
            f"Expected {name!r} on all {len(shards)} replicas, but found it on {len(present)}. "
            f"Use shards({name!r}), or inside forward local({name!r})."
        )
    device = _output_device(split, present[0].device)
    try:
        # DataParallel makes a vector of scalars too.
        return torch.cat([torch.atleast_1d(each).to(device) for each in present], split.dim)
    except (RuntimeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        shapes = ", ".join("nested" if x.is_nested else str(tuple(x.shape)) for x in present)
        raise AmbiguousError(
            f"The shards of {name!r} cannot be joined along dimension {split.dim}: they are "
            f"{shapes}. Use shards({name!r})."
        ) from error


def _output_device(split: Split, first: torch.device) -> torch.device:
    wanted = split.output_device
    if first.type == "cpu" or wanted is None:
        return first
    if isinstance(wanted, int):
        return torch.device("cpu") if wanted < 0 else torch.device(first.type, wanted)
    return torch.device(wanted)
