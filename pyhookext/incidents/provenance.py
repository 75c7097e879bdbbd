"""Which op made each non-finite element, noted by storage so that views and writes follow."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pyhookext.incidents.model_call import ModelCall
from pyhookext.incidents.values import Counts, is_nonfinite

_serials = itertools.count()


class Place(NamedTuple):
    """Where an op ran. A backward op has the module and the line of its forward op."""

    op: str
    stage: Literal["forward", "backward", "update"] = "forward"
    name: str | None = None
    file: str | None = None
    line: int | None = None
    call: ModelCall | None = None


class Holder(NamedTuple):
    """What a tensor is that was non-finite before any traced op wrote it."""

    role: Literal["input", "parameter", "buffer", "gradient", "output_gradient", "unknown"]
    name: str = ""


@dataclass(eq=False)
class Origin:
    """Non-finite values that came about together: by an op, or before the trace."""

    # Of the op that made them, or of the first that passed them on.
    place: Place
    counts: Counts
    dtype: torch.dtype
    holder: Holder | None = None
    # Infinities that were written on purpose. An op that makes NaN of them is a new origin.
    is_mask: bool = False
    # The call of the model that took them as an argument.
    input_of: ModelCall | None = None
    samples: tuple[int, ...] | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """Of several that meet, the lowest is to blame."""
        return self.is_mask, self.holder is not None and self.holder.role == "gradient", self.serial


@dataclass(eq=False)
class Link:
    """The latest op on a way from an origin. The first link of each is the origin itself."""

    origin: Origin
    place: Place
    counts: Counts
    previous: "Link | None" = field(default=None, repr=False)

    def way(self) -> Iterator["Link"]:
        link: Link | None = self
        while link is not None:
            yield link
            link = link.previous


class Part(NamedTuple):
    """The non-finite elements of a tensor that have one origin. `where` is None for all."""

    link: Link
    where: Tensor | None = None

    def elements(self, tensor: Tensor) -> Tensor:
        return is_nonfinite(tensor) if self.where is None else self.where


class _Mark(NamedTuple):
    links: list[Link]
    # Where there are several: for each element of the storage, its place in `links`.
    choices: Tensor | None = None


class Provenance:
    """A mark says nothing about finite elements, so it may stay when they are written."""

    def __init__(self, discover: Callable[[Tensor], Link]) -> None:
        """`discover` gives an origin to values that no traced op made."""
        self._discover = discover
        self._marks: weakref.WeakKeyDictionary[torch.UntypedStorage, _Mark] = (
            weakref.WeakKeyDictionary()
        )

    def parts(self, tensor: Tensor) -> list[Part]:
        """Of a tensor that holds non-finite values."""
        links, choices = self._mark(tensor)
        if choices is None or len(choices) != _length(tensor):
            return [Part(min(links, key=lambda each: each.origin.rank))]
        choices = _as_in(tensor, choices).where(is_nonfinite(tensor), -1)
        present = [each for each in choices.unique().tolist() if each >= 0]
        return [Part(links[x], choices == x if len(present) > 1 else None) for x in present]

    def write(self, tensor: Tensor, parts: list[Part]) -> None:
        whole, length = tensor.numel() >= _length(tensor), _length(tensor)
        if whole and len(parts) == 1:
            self._marks[tensor.untyped_storage()] = _Mark([parts[0].link])
            return
        links, choices = _Mark([]) if whole else self._mark(tensor)
        if choices is None or len(choices) != length:
            choices = torch.zeros(length, dtype=torch.int32, device=tensor.device)
        for place, part in enumerate(parts, len(links)):
            _as_in(tensor, choices).masked_fill_(part.elements(tensor), place)
        self._marks[tensor.untyped_storage()] = _Mark([*links, *(x.link for x in parts)], choices)

    def _mark(self, tensor: Tensor) -> _Mark:
        storage = tensor.untyped_storage()
        if storage not in self._marks:
            self._marks[storage] = _Mark([self._discover(tensor)])
        return self._marks[storage]


def _length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _as_in(tensor: Tensor, per_element: Tensor) -> Tensor:
    return per_element.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
