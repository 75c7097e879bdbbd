"""What an account held when it was read, on the host."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.kernels import moments, site_state
from pyhookext.kernels.state import State


class Onset(NamedTuple):
    """When a kind of non-finite value first appeared. Observations are numbered from 1."""

    step: int
    order: int


class Onsets(NamedTuple):
    nan_or_posinf: Onset | None = None
    neginf: Onset | None = None

    def earliest(self, other: "Onsets") -> "Onsets":
        pairs = zip(self, other, strict=True)
        return Onsets(*(min(filter(None, pair), default=None) for pair in pairs))


@dataclass(frozen=True, eq=False)
class Statement:
    # Of everything seen, the running step included.
    state: State
    # A row per recorded step that has ended, oldest first: the step, then its moments.
    history: Tensor
    onsets: Onsets

    def __add__(self, other: "Statement") -> "Statement":
        onsets = self.onsets.earliest(other.onsets)
        return Statement(self.state + other.state, _merged(self.history, other.history), onsets)


def _merged(first: Tensor, second: Tensor) -> Tensor:
    if not (len(first) and len(second)):
        return first if len(first) else second
    steps, places = torch.cat([first[:, 0], second[:, 0]]).unique(return_inverse=True)
    aligned = first.new_zeros(2, len(steps), moments.WORDS)
    aligned[0, places[: len(first)]] = first[:, 1:]
    aligned[1, places[len(first) :]] = second[:, 1:]
    return torch.cat([steps[:, None], moments.merged_words(aligned[0], aligned[1])], 1)


def onsets_of(words: list[int], running_step_only: bool = False) -> Onsets:
    """Read from an account's words."""

    def onset(place: int) -> Onset | None:
        in_running_step, order, step = words[place : place + 3]
        if order and not running_step_only:
            return Onset(step, order)
        return Onset(words[site_state.STEP], in_running_step) if in_running_step else None

    return Onsets(onset(site_state.NAN_OR_POSINF), onset(site_state.NEGINF))
