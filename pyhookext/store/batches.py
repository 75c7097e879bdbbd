"""Reads the user's batches: what the model is called with, and which rows are kept."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from pyhookext.errors import InvalidTypeError, InvalidValueError, notify, type_name
from pyhookext.hooks.tensors import tensors_in
from pyhookext.statistics.masks import as_bool_mask
from pyhookext.store.fingerprints import fingerprint
from pyhookext.store.manifest import Place
from pyhookext.text import listed
from pyhookext.wrappers import unwrap

# A key of the batch, or a function of it.
Getter: TypeAlias = str | int | Callable[[Any], Any] | None
# What the model is called with.
Inputs: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

_KINDS_OF_BATCH = "a tensor, a dict of keyword arguments, or a tuple whose first item is the input"


class Batch(NamedTuple):
    """`samples`, `wanted` and `mask` are on the host."""

    inputs: Inputs
    # The index of each sample, and whether it is to be stored.
    samples: Tensor
    wanted: Tensor
    # Only a mask of tokens. One of samples is part of `wanted`.
    mask: Tensor | None
    # The length of the mask's second dimension, or else of the input's.
    tokens: int
    digest: str


def read_batches(
    model: nn.Module, batches: Any, mask: Getter, ids: Getter, batch_dim: int, place: Place
) -> Iterator[Batch]:
    _check_arguments(batches, mask, ids)
    withheld = _not_taken(model, {key for key in (mask, ids) if isinstance(key, str)})
    drawn, seen = _drawn_indices(batches), 0
    for batch in batches:
        inputs = _inputs(batch, withheld)
        kept = None if mask is None else as_bool_mask(_get("mask", mask, batch)).cpu()
        if kept is not None and not kept.dim():
            raise InvalidValueError(
                "Expected a mask of shape (batch,) or (batch, token), but found a scalar."
            )
        size = _size(inputs, batch_dim) if kept is None else len(kept)
        given, wanted = next(drawn, (None, None))
        if ids is not None:
            given = _as_ids(_get("ids", ids, batch), size)
        elif given is not None and len(given) != size:
            raise InvalidValueError(
                f"Expected a batch of the {len(given)} samples that the sampler drew, but "
                f"found {size}. Pass ids= to say which samples a batch holds."
            )
        if wanted is None or len(wanted) != size:
            wanted = torch.ones(size, dtype=torch.bool, device="cpu")
        if kept is not None and kept.dim() == 1:
            wanted, kept = wanted & kept, None
        digest = fingerprint([*inputs, given, wanted, kept])
        in_turn = torch.arange(seen, seen + size, device="cpu") * place.ranks + place.rank
        seen += size
        leading = (x for x in (kept, *tensors_in(*inputs)) if x is not None and not x.is_nested)
        tokens = next((x.size(1) for x in leading if x.dim() > 1), 0)
        yield Batch(inputs, in_turn if given is None else given, wanted, kept, tokens, digest)


def copied(inputs: Inputs, replacements: dict[int, Any] | None = None) -> Inputs:
    """A copy that the model may overwrite, if one can be made. `replacements` goes by `id`."""
    with contextlib.suppress(Exception):
        clones = {id(each): each.clone() for each in tensors_in(*inputs)}
        return copy.deepcopy(inputs, clones | (replacements or {}))
    return inputs


def _check_arguments(batches: Any, mask: Getter, ids: Getter) -> None:
    if isinstance(batches, Tensor | Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise InvalidTypeError(
            f"Expected an iterable of batches, but found a {type_name(batches)}. Pass a "
            "DataLoader, [batch] for a single one, or tensor.split(batch_size)."
        )
    for name, getter in (("mask", mask), ("ids", ids)):
        if type(getter) is bool or not (isinstance(getter, str | int | None) or callable(getter)):
            raise InvalidTypeError(
                f"Expected {name} to be a key of the batch or a function of it, but found a "
                f"{type_name(getter)}. Put it into each batch, and pass its key."
            )
    if ids is None and isinstance(_sampler(batches), RandomSampler):
        notify(
            "The loader shuffles, so the stored sample indices are not the data set's, and "
            "resuming needs the same seed. Pass shuffle=False, or give the indices as ids=."
        )


def _inputs(batch: Any, withheld: set[str]) -> Inputs:
    if isinstance(batch, tuple | list) and batch:
        batch = batch[0]
    elif not isinstance(batch, Tensor | Mapping):
        raise InvalidTypeError(
            f"Expected each batch to be {_KINDS_OF_BATCH}, but found {type_name(batch)}."
        )
    if isinstance(batch, Mapping):
        return (), {key: value for key, value in batch.items() if key not in withheld}
    return (batch,), {}


def _not_taken(model: nn.Module, keys: set[str]) -> set[str]:
    """Those that `forward` does not take as keywords."""
    try:
        parameters = inspect.signature(unwrap(model).forward).parameters
    except ValueError:
        return set()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return set() if takes_any else keys - set(parameters)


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


def _size(inputs: Inputs, batch_dim: int) -> int:
    for tensor in tensors_in(*inputs):
        if tensor.dim() > batch_dim:
            return tensor.size(batch_dim)
    for value in (*inputs[0], *inputs[1].values()):
        if isinstance(value, list | tuple) or getattr(value, "shape", None):
            return len(value)
    raise InvalidTypeError(
        f"Expected each batch to be {_KINDS_OF_BATCH}, with the samples along dimension "
        f"{batch_dim}, but found no such tensor in it."
    )


def _as_ids(value: Any, size: int) -> Tensor:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        value = torch.as_tensor(value, device="cpu")
        if value.shape == (size,) and not (value.is_floating_point() or value.is_complex()):
            return value.to(torch.int64, copy=True)  # type: ignore[no-any-return]
    found = f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else type_name(value)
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
        is_own = turns * sampler.num_replicas + sampler.rank < total
        yield torch.tensor(indices, device="cpu"), is_own
        seen += len(indices)
