"""Adds each tensor to its site's account, on the tensor's own device."""

import itertools
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext import torch_internals
from pyhookext.errors import InvalidTypeError
from pyhookext.hooks.masks import Mask
from pyhookext.hooks.passes import Call
from pyhookext.hooks.sink import Sink, UnobservableError
from pyhookext.hooks.sites import Site, Sites
from pyhookext.kernels.accumulate import Extras
from pyhookext.kernels.binning import Binning
from pyhookext.kernels.ledger import Account, Ledger
from pyhookext.kernels.streams import is_capturing
from pyhookext.monitor.channels import ChannelChooser
from pyhookext.statistics.masks import fits
from pyhookext.statistics.values import dense_parts, dense_whole, is_plain


class Settings(NamedTuple):
    binning: Binning | None
    channels: ChannelChooser | None
    every: int
    history: int


@dataclass(eq=False)
class Cell:
    """One site on one device."""

    site: Site
    ledger: Ledger
    account: Account
    dtype: str
    shard: tuple[int, ...]
    # Whether the host knows of a write. The replay of a CUDA graph writes without telling it.
    seen: bool = False
    remarks: set[str] = field(default_factory=set)


class Recorder(Sink):
    routed = False
    sites: Sites

    def __init__(self, settings: Settings) -> None:
        self.settings, self.step = settings, 0
        # Whether the host knows that this step is not recorded. The device decides all the same.
        self.paused = False
        self.scaler: Any = None
        self.ledgers: dict[torch.device, Ledger] = {}
        self.cells: dict[Site, dict[torch.device, Cell]] = {}
        self._steps_unseen = False
        self._orders = itertools.count(1)
        self._opening = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or saved model carries no statistics.
        return Recorder, (self.settings,), {"sites": self.sites}

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        cell = self.cells[site].get(tensor.device) if site in self.cells else None
        scaled = self.scaler is not None and site[1].startswith("grad_")
        if cell and not (scaled or call.mask or self.settings.channels) and is_plain(tensor):
            cell.seen |= not self.paused
            cell.account.add(tensor, next(self._orders))
            return
        scale = torch_internals.loss_scale(self.scaler) if scaled else None
        self.add(site, tensor, scale, call.mask, self.settings.channels)

    def add(
        self,
        site: Site,
        tensor: Tensor,
        loss_scale: Tensor | None = None,
        mask: Mask | None = None,
        channels: ChannelChooser | None = None,
        *,
        excused: bool = False,
    ) -> None:
        """The general case. Non-finite values that are `excused` are counted but raise no alarm."""
        shaped = (mask or channels) and not tensor.is_nested
        try:
            parts = [dense_whole(tensor)] if shaped else dense_parts(tensor)
        except InvalidTypeError as error:
            raise UnobservableError(str(error)) from None
        device = tensor.device
        cell = self.cells.get(site, {}).get(device) or self._open(site, tensor)
        extras = Extras(None if loss_scale is None else loss_scale.to(device, non_blocking=True))
        if mask:
            if shaped and fits(kept := mask.on(device), parts[0]):
                extras = extras._replace(mask=kept)
            elif not tensor.is_nested:  # It has no padding to leave out.
                cell.remarks.add("unmasked")
        if channels and (dim := self._channel_dim(cell, channels, tensor, parts[0])) is not None:
            extras = extras._replace(channels=cell.account.channels, channel_dim=dim)
        cell.seen |= not self.paused
        order = 0 if excused else next(self._orders)
        for part in parts:
            cell.account.add(part, order, extras)

    def end_step(self) -> None:
        for ledger in list(self.ledgers.values()):
            ledger.end_step()
            # Replays will end steps that the host does not count.
            self._steps_unseen |= is_capturing(ledger.device)
        self._count_to(self.step + 1)

    def set_step(self, step: int) -> None:
        for ledger in self.ledgers.values():
            ledger.set_step(step)
        self._count_to(step)

    def reset(self) -> None:
        for ledger in self.ledgers.values():
            ledger.clear()
        for cell in self.cells_of(self.cells):
            cell.seen = False
            cell.remarks.clear()

    def cells_of(self, sites: Iterable[Site]) -> list[Cell]:
        return [cell for site in list(sites) for cell in list(self.cells.get(site, {}).values())]

    def _count_to(self, step: int) -> None:
        self.step = step
        self.paused = step % self.settings.every != 0 and not self._steps_unseen

    def _open(self, site: Site, tensor: Tensor) -> Cell:
        device = tensor.device
        with self._opening:
            if device not in self.ledgers:
                binning, _, every, history = self.settings
                ledger = Ledger(device, binning, every, history, len(self.sites.wanted()) or 1)
                ledger.set_step(self.step)
                self.ledgers[device] = ledger
            on_devices, ledger = self.cells.setdefault(site, {}), self.ledgers[device]
            if device not in on_devices:
                dtype = str(tensor.dtype).removeprefix("torch.")
                shard = torch_internals.shard_coordinates(tensor)
                on_devices[device] = Cell(site, ledger, ledger.open(), dtype, shard)
            return on_devices[device]

    def _channel_dim(
        self, cell: Cell, chooser: ChannelChooser, tensor: Tensor, local: Tensor
    ) -> int | None:
        dim = chooser.dim(self.sites.layer_of(cell.site[0]), local.dim())
        if dim is not None and not (tensor.is_nested or torch_internals.is_sharded(tensor, dim)):
            count = local.size(dim)
            with self._opening:
                held = cell.account.channels
                if held is None or (len(held) != count and not cell.seen):
                    cell.ledger.open_channels(cell.account, count)
                    return dim
            if len(held) == count:
                return dim
        cell.remarks.add("no_channels")
        return None
