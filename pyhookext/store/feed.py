"""Reads the user's batches: what the model is called with, and which rows are kept."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from pyhookext.errors import InvalidTypeError, InvalidValueError, Notice, type_name
from pyhookext.hooks.tensors import tensors_in
from pyhookext.statistics.masks import as_bool_mask
from pyhookext.store.fingerprints import fingerprint
from pyhookext.store.manifest import Place
from pyhookext.text import listed
from pyhookext.wrappers import unwrap

# A key of the batch, or a function of it.
Getter: TypeAlias = str | int | Callable[[Any], Any] | None

_KINDS_OF_BATCH = "a tensor, a dict of keyword arguments, or a tuple whose first item is the input"


class Batch(NamedTuple):
    """`samples`, `wanted` and `mask` are on the host."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The index of each sample, and whether it is to be stored.
    samples: Tensor
    wanted: Tensor
    # Only a mask of tokens. One of samples is part of `wanted`.
    mask: Tensor | None
    digest: str


class Feed:
    def __init__(
        self, model: nn.Module, batches: Iterable[Any], mask: Getter, ids: Getter, place: Place
    ) -> None:
        if isinstance(batches, Tensor | Mapping | str) or not (
            isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        ):
            raise InvalidTypeError(
                f"Expected an iterable of batches, but found a {type_name(batches)}. Pass a "
                "DataLoader, [batch] for a single one, or tensor.split(batch_size)."
            )
        for name, getter in (("mask", mask), ("ids", ids)):
            if isinstance(getter, bool) or not (
                isinstance(getter, str | int | None) or callable(getter)
            ):
                raise InvalidTypeError(
                    f"Expected {name} to be a key of the batch or a function of it, but found a "
                    f"{type_name(getter)}. Put it into each batch, and pass its key."
                )
        self._batches, self._mask, self._ids, self._place = batches, mask, ids, place
        self._withheld = {key for key in (mask, ids) if isinstance(key, str)}
        self._withheld -= _accepted(model, self._withheld)
        if ids is None and isinstance(_sampler(batches), RandomSampler):
            warnings.warn(
                "The loader shuffles, so the stored sample indices are not the data set's, and "
                "resuming needs the same seed. Pass shuffle=False, or give the indices as ids=.",
                Notice,
                stacklevel=3,
            )

    def __iter__(self) -> Iterator[Batch]:
        drawn, seen, (rank, ranks) = _drawn_indices(self._batches), 0, self._place
        for batch in self._batches:
            args, kwargs = self._arguments(batch)
            mask = None if self._mask is None else self._host_mask(batch)
            size = _size(args, kwargs) if mask is None else len(mask)
            given, wanted = self._given_indices(batch, size, next(drawn, None))
            if mask is not None and mask.dim() == 1:
                wanted, mask = wanted & mask, None
            digest = fingerprint([args, kwargs, given, wanted, mask])
            in_turn = torch.arange(seen, seen + size, device="cpu") * ranks + rank
            seen += size
            yield Batch(args, kwargs, in_turn if given is None else given, wanted, mask, digest)

    def _arguments(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(batch, tuple | list) and batch:
            batch = batch[0]
        elif not isinstance(batch, Tensor | Mapping):
            raise InvalidTypeError(
                f"Expected each batch to be {_KINDS_OF_BATCH}, but found {type_name(batch)}."
            )
        if isinstance(batch, Mapping):
            return (), {key: value for key, value in batch.items() if key not in self._withheld}
        return (batch,), {}

    def _host_mask(self, batch: Any) -> Tensor:
        mask = as_bool_mask(_get("mask", self._mask, batch)).cpu()
        if not mask.dim():
            raise InvalidValueError(
                "Expected a mask of shape (batch,) or (batch, token), but found a scalar."
            )
        return mask

    def _given_indices(
        self, batch: Any, size: int, drawn: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor | None, Tensor]:
        """The samples' indices if the user or the sampler says, and which samples are wanted."""
        samples, wanted = None, torch.ones(size, dtype=torch.bool, device="cpu")
        if drawn is not None and len(drawn[0]) == size:
            samples, wanted = drawn
        elif drawn is not None and self._ids is None:
            raise InvalidValueError(
                f"Expected a batch of the {len(drawn[0])} samples that the sampler drew, but "
                f"found {size}. Pass ids= to say which samples a batch holds."
            )
        if self._ids is not None:
            samples = _as_ids(_get("ids", self._ids, batch), size)
        return samples, wanted


def _accepted(model: nn.Module, keys: set[str]) -> set[str]:
    """Those that `forward` takes as keywords."""
    try:
        parameters = inspect.signature(unwrap(model).forward).parameters
    except ValueError:
        return keys
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return keys if takes_any else keys & set(parameters)


def _get(name: str, getter: Getter, batch: Any) -> Any:
    if callable(getter):
        return getter(batch)
    if isinstance(batch, tuple | list):
        if isinstance(getter, int) and -len(batch) <= getter < len(batch):
            return batch[getter]
        if isinstance(getter, str) and getter in getattr(batch, "_fields", ()):
            return getattr(batch, getter)
        batch = batch[0] if isinstance(batch[0], Mapping) else batch
    if isinstance(batch, Mapping) and getter in batch:
        return batch[getter]
    found = f"the keys {listed(batch)}" if isinstance(batch, Mapping) else f"a {type_name(batch)}"
    raise InvalidValueError(
        f"Expected each batch to have the key {getter!r}, but found {found}. "
        f"Pass {name}= one of its keys, or a function of the batch."
    )


def _size(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    for tensor in tensors_in(args, kwargs):
        if tensor.dim():
            return tensor.size(0)
    for value in (*args, *kwargs.values()):
        if isinstance(value, list | tuple) or getattr(value, "shape", None):
            return len(value)
    raise InvalidTypeError(
        f"Expected each batch to be {_KINDS_OF_BATCH}, with the samples along the first "
        "dimension, but found no such tensor in it."
    )


def _as_ids(value: Any, size: int) -> Tensor:
    try:
        ids = torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        found = type_name(value)
    else:
        if ids.shape == (size,) and not (ids.is_floating_point() or ids.is_complex()):
            return ids.to(torch.int64, copy=True)
        found = f"{ids.dtype} of shape {tuple(ids.shape)}"
    raise InvalidValueError(
        f"Expected ids to give one integer for each of the batch's {size} samples, but found "
        f"{found}."
    )


def _sampler(batches: object) -> object:
    """A loader's sampler, if its batches are that sampler's indices in order."""
    if not isinstance(batches, DataLoader) or type(batches.batch_sampler) is not BatchSampler:
        return None
    return batches.batch_sampler.sampler if batches.in_order else None


def _drawn_indices(batches: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Under a DistributedSampler: each batch's indices in the data set, and which are no padding.

    That sampler draws the same each time, and repeats samples so that all ranks get equally many.
    """
    sampler: Any = _sampler(batches)
    if type(sampler) is not DistributedSampler:
        return
    total, seen = len(sampler.dataset), 0  # type: ignore[arg-type]
    for indices in batches.batch_sampler:
        turns = torch.arange(seen, seen + len(indices), device="cpu")
        yield (
            torch.tensor(indices, device="cpu"),
            turns * sampler.num_replicas + sampler.rank < total,
        )
        seen += len(indices)
