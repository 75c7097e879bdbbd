"""Keeps one state per site and device."""

import functools
import operator
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext.errors import InvalidTypeError
from pyhookext.hooks.observer import Readings
from pyhookext.hooks.passes import Call
from pyhookext.hooks.sink import Sink, UnobservableError
from pyhookext.hooks.sites import Site
from pyhookext.kernels.accumulate import accumulator
from pyhookext.kernels.binning import Binning
from pyhookext.kernels.state import State
from pyhookext.statistics.stats import Stats
from pyhookext.statistics.values import dense_parts


class _Cell(NamedTuple):
    state: State
    add: Callable[[Tensor], None]


class Recorder(Sink, Readings[Stats]):
    routed = False
    period = "since the start or reset()"

    def __init__(self, binning: Binning | None) -> None:
        self._binning = binning
        self._cells: dict[Site, dict[torch.device, _Cell]] = {}
        self._creating = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or saved model carries no statistics.
        return Recorder, (self._binning,)

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        try:
            parts = dense_parts(tensor)
        except InvalidTypeError as error:
            raise UnobservableError(str(error)) from None
        try:
            cell = self._cells[site][tensor.device]
        except KeyError:
            cell = self._new_cell(site, tensor.device)
        for part in parts:
            cell.add(part)

    def _new_cell(self, site: Site, device: torch.device) -> _Cell:
        state = State.empty(device, self._binning)
        cell = _Cell(state, accumulator(state))
        with self._creating:
            return self._cells.setdefault(site, {}).setdefault(device, cell)

    def reset(self) -> None:
        self._cells = {}

    def names(self, at: str) -> Iterable[str]:
        return [name for name, each in list(self._cells) if each == at]

    def has(self, site: Site) -> bool:
        return site in self._cells

    def read(self, site: Site) -> Stats:
        states = [
            cell.state + State.empty(cell.state.words.device, self._binning)
            for cell in self._cells[site].values()
        ]
        return Stats(functools.reduce(operator.add, states))
