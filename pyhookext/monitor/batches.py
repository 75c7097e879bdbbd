"""Records one tensor for each of a model's parameters, in one call per device."""

import contextlib
import itertools
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

from torch import Tensor, nn

from pyhookext.errors import InvalidValueError
from pyhookext.hooks.sink import UnobservableError
from pyhookext.kernels.backends import is_native
from pyhookext.kernels.native import DTYPES
from pyhookext.kernels.site_table import Batch, SiteTable
from pyhookext.monitor.parameters import Parameter, has_values
from pyhookext.monitor.recorder import RecordedSite, Recorder, readable_parts, scale_on

_DEVICE, _DTYPE, _LAYOUT = attrgetter("device"), attrgetter("dtype"), attrgetter("layout")


class _Launch(NamedTuple):
    table: SiteTable
    batch: Batch
    tensors: slice
    sites: list[RecordedSite]


class ParameterBatches:
    """For one `at`. Which site takes which tensor is worked out again only when that changes."""

    def __init__(self, recorder: Recorder, at: str, checking: bool = False) -> None:
        """Where it is only `checking` for NaN, a rank's own term will do, and nothing is said."""
        self._recorder, self._at, self._checking = recorder, at, checking
        self._listing: list[Parameter] = []
        self._types: list[type] = []
        self._kinds: list[Any] = []
        self._launches: list[_Launch] = []
        # Whether every tensor that is there can be read as it is.
        self._plain = False
        # Whether one native call takes them all. It writes nothing if one has changed its device
        # or layout, and notices that far sooner than Python can.
        self._op_checks = False
        self._added_in = -1
        self._before: list[tuple[_Launch, Tensor | None]] = []

    def add(
        self,
        listing: list[Parameter],
        tensors: list[Any],
        loss_scale: Tensor | None = None,
        *,
        excused: bool = False,
        replacing: bool = False,
    ) -> None:
        """A tensor may be None. Non-finite values that are `excused` count, but raise no alarm.

        With `replacing`, they take the place of those that such a call added in the same step.
        """
        recorder = self._recorder
        if replacing and self._added_in == recorder.step:
            for launch, counters in self._before:
                launch.table.take_back(launch.batch, counters)
        types = list(map(type, tensors))
        parts = [each for each in tensors if each is not None] if NoneType in types else tensors
        as_planned = self._plain and listing is self._listing and types == self._types
        if as_planned and self._op_checks and not replacing:
            with contextlib.suppress(RuntimeError, InvalidValueError):
                self._launch(parts, loss_scale, excused)
                return
        kinds = [*map(_DEVICE, parts), *map(_DTYPE, parts), *map(_LAYOUT, parts)]
        if not (as_planned and kinds == self._kinds):
            self._listing, self._types, self._kinds = listing, types, kinds
            parts = self._plan(tensors)
        if replacing:
            self._added_in = recorder.step
            self._before = [
                (each, each.table.copy_counters(each.batch) if recorder.binned else None)
                for each in self._launches
            ]
        self._launch(parts, loss_scale, excused)

    def _launch(self, parts: list[Tensor], loss_scale: Tensor | None, excused: bool) -> None:
        recorder = self._recorder
        for table, batch, places, sites in self._launches:
            order = 0 if excused else recorder.orders(len(batch.rows))
            scale = scale_on(table.device, loss_scale)
            table.add_many(batch, parts[places], order, scale, recorder.binned)
            if not ((sites[0].seen and sites[-1].seen) or recorder.paused):
                for each in sites:
                    each.seen = True

    def _plan(self, tensors: list[Any]) -> list[Tensor]:
        """Returns the dense tensors for the launches."""
        pairs: list[tuple[RecordedSite, Tensor]] = []
        self._plain = True
        for parameter, tensor in zip(self._listing, tensors, strict=True):
            if tensor is None:
                continue
            parts = self._parts(parameter, tensor)
            self._plain &= len(parts) == 1 and parts[0] is tensor
            if parts:
                recorded = self._recorder.open((parameter.name, self._at), tensor, parameter.part)
                recorded.seen |= not self._recorder.paused
                if parameter.unsure:
                    recorded.remarks.add("ranks_unsure")
                pairs += [(recorded, part) for part in parts]

        self._launches, done = [], 0
        runs = itertools.groupby((x for x, _ in pairs), lambda x: (x.table, x.buffers.page))
        for (table, page), run in runs:
            sites = list(run)
            counters = [x.buffers.state.counters for x in sites]
            batch = Batch(
                page, [x.buffers.row for x in sites], [x for x in counters if x is not None]
            )
            self._launches.append(
                _Launch(table, batch, slice(done, done := done + len(sites)), sites)
            )
        self._op_checks = len(self._launches) == 1 and is_native(self._launches[0].table.device)
        return [part for _, part in pairs]

    def _parts(self, parameter: Parameter, tensor: Tensor) -> list[Tensor]:
        if not has_values(tensor):
            return []
        try:
            parts = readable_parts(tensor, partial=self._checking)
        except UnobservableError as error:
            if self._checking:
                return _real_parts(tensor)
            self._recorder.sites.skip((parameter.name, self._at), str(error))
            return []
        as_it_is = type(tensor) is nn.Parameter and tensor.dtype in DTYPES and len(parts) == 1
        return [tensor] if as_it_is and not (tensor.is_nested or tensor.is_mkldnn) else parts


def _real_parts(tensor: Tensor) -> list[Tensor]:
    """Complex values have no statistics, but can be NaN."""
    with contextlib.suppress(UnobservableError):
        if tensor.is_complex():
            values = tensor.detach().resolve_conj()
            return [
                *readable_parts(values.real, partial=True),
                *readable_parts(values.imag, partial=True),
            ]
    return []
