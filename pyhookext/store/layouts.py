"""Finds where the samples and the tokens lie in a layer's tensors.

Equal sizes prove nothing, so the model is run once more on some of the batch's samples. The right
dimension changes its size with them, and holds the values that those samples had before.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext.errors import notify
from pyhookext.hooks.tensors import tensors_in
from pyhookext.store.batches import Batch, Inputs, copied
from pyhookext.store.manifest import Stream
from pyhookext.store.passes import Runner, as_dense, relative_error

# How many choices are tried of the inputs that go by sample. A causal mask, say, does not.
_MOST_CHOICES = 8
# Kernels differ with the batch size, and a GPU's float32 convolutions keep only ten bits.
_LEAST_TOLERANCE = 3e-3


class Layout(NamedTuple):
    """Dimension `dim` of `ndim` has `entries` for each sample, or with None one for each token."""

    ndim: int
    dim: int = 0
    entries: int | None = 1
    # Whether that dimension runs through all samples before it comes to their next entry.
    interleaved: bool = False

    def fits(self, x: Tensor, batch: Batch) -> bool:
        length = len(batch.samples) * (self.entries or batch.tokens)
        return x.dim() == self.ndim > self.dim and x.size(self.dim) == length

    def by_sample(self, x: Tensor, size: int) -> Tensor:
        """A view with the samples first."""
        if self.entries != 1:
            x = x.unflatten(self.dim, (-1, size) if self.interleaved else (size, -1))
        return x.movedim(self.dim + self.interleaved, 0)

    def moved(self, dim: int) -> int:
        """Where `by_sample` puts a dimension."""
        return dim + 1 if self.entries != 1 or dim < self.dim else 0 if dim == self.dim else dim


class LayoutFinder:
    def __init__(self, runner: Runner, batch_dim: int | None) -> None:
        self._runner, self._batch_dim = runner, batch_dim
        self._known: dict[Stream, Layout] = {}

    def find(self, batch: Batch, tensors: dict[Stream, Tensor]) -> dict[Stream, Layout]:
        """Leaves out the tensors that do not go by sample."""
        size, known = len(batch.samples), self._known
        if self._batch_dim is not None:
            known = {s: Layout(x.dim(), self._batch_dim) for s, x in tensors.items()}
        found = {s: known[s] for s in tensors.keys() & known if known[s].fits(tensors[s], batch)}
        unknown = {s: x for s, x in tensors.items() if s not in found and self._batch_dim is None}
        untried = dict(unknown)
        # The second keeps all that the batch may depend on, such as its longest text.
        for index in [[0, size - 1]] * (size > 2) + [[0, *range(size)]]:
            for stream, after in self._trial(batch, index, unknown).items():
                errors = dict(_errors(unknown[stream], after, batch, index))
                best, epsilon = min(errors.values(), default=0), self._runner.epsilon(after)
                close = [each for each in errors if errors[each] <= 4 * best + epsilon]
                agrees = best <= max(epsilon**0.5, _LEAST_TOLERANCE)
                if len(close) == 1:
                    found[stream] = known[stream] = close[0]
                    if not agrees:
                        _assume(stream, close[0].dim, "it depends on other samples, or on chance")
                elif close and agrees and len(index) > size:
                    # Its values are all alike, which says nothing about other batches.
                    found[stream] = min(close, key=errors.__getitem__)
                # In a batch of one, even what all samples would share is that sample's.
                if stream in found or size > 1:
                    untried.pop(stream, None)
                if stream in found or after.shape == unknown[stream].shape:
                    del unknown[stream]
        for stream in (s for s, x in untried.items() if x.shape[:1] == (size,)):
            found[stream] = known[stream] = Layout(tensors[stream].dim())
            if size > 1:
                _assume(stream, 0, "the model does not run on another number of samples")
        return found

    def with_tokens(
        self, batch: Batch, tensors: dict[Stream, Tensor], layouts: dict[Stream, Layout]
    ) -> set[Stream]:
        """Those of `tensors`, which have their samples first, that have the mask's tokens next."""
        if batch.mask is None:
            return set()
        size, tokens, *more = shape = batch.mask.shape
        fitting = {s: x for s, x in tensors.items() if x.shape[: len(shape)] == shape}
        # These may as well have channels there.
        unsure = {s: x for s, x in fitting.items() if x.dim() == 2 or tokens in x.shape[2:]}
        if unsure and not more and self._batch_dim is None:
            index = list(range(tokens - 1)) or [0, 0]
            trial = self._trial(batch, index, unsure, by_token=True)
            for stream in unsure:
                layout, after = layouts[stream], trial.get(stream)
                if after is None or not layout.fits(after, batch._replace(tokens=len(index))):
                    _assume(stream, 1, "the model does not run on fewer tokens", "tokens")
                elif layout.by_sample(after, size).size(1) == tokens:
                    del fitting[stream]
        return set(fitting)

    def _trial(
        self, batch: Batch, index: list[int], wanted: dict[Stream, Tensor], by_token: bool = False
    ) -> dict[Stream, Tensor]:
        """The `wanted` tensors of a pass on the samples or tokens `index`."""
        tokens = 0 if batch.mask is None else batch.mask.size(1)
        size, length = (tokens, len(index)) if by_token else (len(batch.samples), tokens)
        for inputs in _indexed(batch.inputs, index, size, by_token) if wanted else ():
            if (trial := self._runner.try_out(inputs)) is not None:
                return {s: as_dense(x, length) for s, x in trial.items() if s in wanted}
        return {}


def _errors(
    before: Tensor, after: Tensor, batch: Batch, index: list[int]
) -> Iterator[tuple[Layout, float]]:
    """Each layout that explains the shape of `after`, and how far it is from its values."""
    size = len(batch.samples)
    for dim, length in enumerate(before.shape):
        entries, rest = divmod(length, size)
        shape = *before.shape[:dim], entries * len(index), *before.shape[dim + 1 :]
        if entries and not rest and after.shape == shape:
            per_sample = None if entries == batch.tokens > 1 else entries
            for interleaved in (False, True) if entries > 1 else (False,):
                layout = Layout(len(shape), dim, per_sample, interleaved)
                expected = torch.stack([layout.by_sample(before, size)[each] for each in index])
                yield layout, relative_error(layout.by_sample(after, len(index)), expected)


def _indexed(inputs: Inputs, index: list[int], size: int, by_token: bool) -> Iterator[Inputs]:
    """`inputs` with the entries `index` of a dimension of `size`: in all of them, then in fewer."""
    options: list[list[dict[int, Any]]] = []
    values: list[Any] = [*tensors_in(*inputs), *inputs[0], *inputs[1].values()]
    for x in {id(each): each for each in values}.values():
        if isinstance(x, list) and len(x) == size:
            options.append([{id(x): [x[each] for each in index]}, {}])
        elif _is_array(x):
            dims = [dim for dim, length in enumerate(x.shape) if length == size]
            # A later input may have the samples second, as a recurrent layer's state does.
            latest = 1 if any(len(each) > 1 for each in options) else 0
            of_samples, of_tokens = [d for d in dims[:1] if d <= latest], [d for d in dims if d]
            dims = (of_tokens or dims) if by_token else of_samples
            options.append([*({id(x): x[(*[slice(None)] * d, index)]} for d in dims), {}])
    for chosen in itertools.islice(itertools.product(*options), _MOST_CHOICES):
        replacements = {key: x for each in chosen for key, x in each.items()}
        if replacements and (changed := copied(inputs, replacements)) is not inputs:
            yield changed


def _is_array(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.layout is torch.strided and not x.is_nested
    return hasattr(x, "__array_interface__") and hasattr(x, "shape")


def _assume(stream: Stream, dim: int, reason: str, what: str = "samples") -> None:
    notify(
        f"collect takes dimension {dim} of {stream} for the {what}, but cannot confirm it: "
        f"{reason}. If the model's input has the sequence first, as with batch_first=False, pass "
        "batch_dim=1. If all is well, batch_dim=0 silences this."
    )
