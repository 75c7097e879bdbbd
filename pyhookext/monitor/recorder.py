"""Adds each tensor to its site's state, on the tensor's own device."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from pyhookext import torch_internals
from pyhookext.errors import InvalidTypeError
from pyhookext.hooks.masks import Mask
from pyhookext.hooks.passes import Call
from pyhookext.hooks.sink import Sink, UnobservableError
from pyhookext.hooks.sites import Site
from pyhookext.kernels.accumulate import Extras, TryAdd
from pyhookext.kernels.binning import Binning
from pyhookext.kernels.site_table import SiteBuffers, SiteTable
from pyhookext.kernels.streams import is_capturing
from pyhookext.monitor.channels import ChannelChooser
from pyhookext.record.record import LEARNING_RATE, RunEvent, SiteInfo
from pyhookext.statistics.masks import fits
from pyhookext.statistics.values import dense_parts, dense_whole
from pyhookext.torch_internals import sharding

_PARTIAL = (
    "It is a Partial DTensor, whose values exist only as a sum over the ranks, and pyhookext does "
    "not communicate while a model runs."
)
# Room for the model's own input and output, so that most tables have one page.
SPARE_ROWS = 8


class Settings(NamedTuple):
    binning: Binning | None = None
    channels: ChannelChooser | None = None
    every: int = 1
    history: int = 0
    histogram_every: int = 1


@dataclass(eq=False)
class RecordedSite:
    """One site in one table."""

    site: Site
    table: SiteTable
    buffers: SiteBuffers
    dtype: str
    part: tuple[int, ...] | None
    # Whether the host knows of a write. The replay of a CUDA graph writes without telling it.
    seen: bool = False
    remarks: set[str] = field(default_factory=set)

    @property
    def info(self) -> SiteInfo:
        return SiteInfo(*self.site, self.dtype, frozenset(self.remarks), self.part)


class Recorder(Sink):
    """Passes without gradients have tables of their own, so that history can leave them out."""

    routed = False

    def __init__(self, settings: Settings) -> None:
        self.settings, self.step = settings, 0
        # Whether the host knows that this step is not recorded. The device decides all the same.
        self.paused = False
        self.binned = True
        # Whether the user has paused the monitor.
        self.suspended = False
        self.scaler: Any = None
        self.spare_rows = SPARE_ROWS
        # Whether the model was called with gradients, whatever `no_grad` it may use inside.
        self.in_training_pass = False
        # The latest tensor of the site that is likely to be the model's output too.
        self.last_site: Site | None = None
        self.last_tensor: Callable[[], Tensor | None] = lambda: None
        self.last_version = 0
        self.tables: dict[tuple[torch.device, bool], SiteTable] = {}
        self.recorded: dict[tuple[Site, torch.device, bool], RecordedSite] = {}
        self.events: list[RunEvent] = []
        # Without and with training: how a site that has been seen takes a plain tensor on the
        # device of its last. Among hundreds of sites, each object on the way is a cache miss.
        self._shortcuts: tuple[dict[Site, TryAdd], dict[Site, TryAdd]] = {}, {}
        self._steps_unseen = False
        self._orders = itertools.count(1)
        self._opening = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or saved model carries no statistics.
        return Recorder, (self.settings,), {"sites": self.sites}

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        backward = site[1][0] == "g"
        training = backward or is_grad_enabled() or self.is_training()
        if site == self.last_site and not tensor.is_inference():
            self.last_tensor = weakref.ref(tensor)
            self.last_version = torch_internals.version(tensor)
        scaled, shortcuts = backward and self.scaler is not None, self._shortcuts[training]
        try_add = None if scaled or call.mask else shortcuts.get(site)
        if try_add and try_add(tensor, next(self._orders)):
            return
        scale = torch_internals.loss_scale(self.scaler) if scaled else None
        self.add(site, tensor, training, scale, call.mask, self.settings.channels)
        if not (self.paused or self.settings.channels):
            buffers = self.recorded[site, tensor.device, training].buffers
            shortcuts[site] = buffers.try_add if self.binned else buffers.try_add_without_histogram

    def is_training(self) -> bool:
        """Whether this forward pass belongs to training, though gradients may be off right here."""
        return self.in_training_pass or is_grad_enabled() or torch_internals.in_function_forward()

    def add(
        self,
        site: Site,
        tensor: Tensor,
        training: bool = True,
        loss_scale: Tensor | None = None,
        mask: Mask | None = None,
        channels: ChannelChooser | None = None,
    ) -> None:
        """The general case."""
        shaped = (mask or channels) and not tensor.is_nested
        parts = readable_parts(tensor, whole=bool(shaped))
        device = tensor.device
        recorded = self.recorded.get((site, device, training)) or self.open(
            site, tensor, sharding.dtensor_part(tensor), training
        )
        extras = Extras(scale_on(device, loss_scale))
        if mask:
            if shaped and fits(kept := mask.on(device), parts[0]):
                extras = extras._replace(mask=kept)
            elif not tensor.is_nested:  # It has no padding to leave out.
                recorded.remarks.add("unmasked")
        buffers = recorded.buffers
        if (
            channels
            and (dim := self._channel_dim(recorded, channels, tensor, parts[0])) is not None
        ):
            extras = extras._replace(channels=buffers.channels, channel_dim=dim)
        recorded.seen |= not self.paused
        add, order = buffers.add if self.binned else buffers.add_without_histogram, self.orders(1)
        for part in parts:
            add(part, order, extras)

    def orders(self, count: int) -> int:
        """The first of the numbers for the next `count` observations."""
        first = next(self._orders)
        if count > 1:
            self._orders = itertools.count(first + count)
        return first

    def open(
        self, site: Site, tensor: Tensor, part: tuple[int, ...] | None, training: bool = True
    ) -> RecordedSite:
        device, settings = tensor.device, self.settings
        with self._opening:
            if (device, training) not in self.tables:
                # A learning rate is on the host, where the model need not be.
                wanted = [at for _, at in self.sites.wanted() if site[1] != LEARNING_RATE]
                rows = sum(training or at in ("input", "output") for at in wanted)
                rows += SPARE_ROWS if site[1] == LEARNING_RATE else self.spare_rows
                table = SiteTable(device, settings.binning, settings.every, settings.history, rows)
                table.set_step(self.step)
                self.tables[device, training] = table
            key, table = (site, device, training), self.tables[device, training]
            if key not in self.recorded:
                buffers = table.open(histogram=site[1] in self.sites.ats)
                dtype = str(tensor.dtype).removeprefix("torch.")
                self.recorded[key] = RecordedSite(site, table, buffers, dtype, part)
                if site[1] in ("input", "output"):
                    self.sites.called.setdefault(site[0])
            return self.recorded[key]

    def end_step(self) -> None:
        for table in list(self.tables.values()):
            table.end_step()
            # Replays will end steps that the host does not count.
            self._steps_unseen |= is_capturing(table.device)
        self.in_training_pass = False
        self._count_to(self.step + 1)

    def set_step(self, step: int) -> None:
        for table in self.tables.values():
            table.set_step(step)
        self._count_to(step)

    def reset(self) -> None:
        self.events, self._shortcuts = [], ({}, {})
        for table in self.tables.values():
            table.clear()
        for recorded in list(self.recorded.values()):
            recorded.seen = False
            recorded.remarks.clear()

    def find(self, sites: Iterable[Site] | None = None) -> list[RecordedSite]:
        """The given sites, or all, in every table that has them."""
        if sites is None:
            return list(self.recorded.values())
        keys = ((site, *table) for site in sites for table in list(self.tables))
        return [self.recorded[key] for key in keys if key in self.recorded]

    def _count_to(self, step: int) -> None:
        every, histogram_every = self.settings.every, self.settings.histogram_every
        self.step = step
        self.paused = step % every != 0 and not self._steps_unseen
        binned = step // every % histogram_every == 0 or self._steps_unseen
        if binned != self.binned:
            self.binned, self._shortcuts = binned, ({}, {})

    def _channel_dim(
        self, recorded: RecordedSite, chooser: ChannelChooser, tensor: Tensor, local: Tensor
    ) -> int | None:
        dim = chooser.dim(self.sites.layer_of(recorded.site[0]), local.dim())
        if dim is not None and not (tensor.is_nested or sharding.is_sharded(tensor, dim)):
            count = local.size(dim)
            with self._opening:
                held = recorded.buffers.channels
                if held is None or (len(held) != count and not recorded.seen):
                    recorded.table.open_channels(recorded.buffers, count)
                    return dim
            if len(held) == count:
                return dim
        recorded.remarks.add("no_channels")
        return None


def readable_parts(tensor: Tensor, whole: bool = False, partial: bool = False) -> list[Tensor]:
    """With `partial`, this rank's term of a Partial DTensor will do."""
    if not partial and sharding.is_partial(tensor):
        raise UnobservableError(_PARTIAL)
    try:
        return [dense_whole(tensor)] if whole else dense_parts(tensor)
    except InvalidTypeError as error:
        raise UnobservableError(str(error)) from None


def scale_on(device: torch.device, loss_scale: Tensor | None) -> Tensor | None:
    # A copy to the host must have arrived before a CPU kernel reads it.
    return None if loss_scale is None else loss_scale.to(device, non_blocking=device.type != "cpu")
