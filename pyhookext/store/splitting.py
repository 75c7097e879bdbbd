"""Splits the tensors of a pass into rows: samples, or the tokens that the mask keeps."""

from typing import NamedTuple

from torch import Tensor

from pyhookext.errors import Error, InvalidTypeError, InvalidValueError, notify
from pyhookext.hooks.sites import Site
from pyhookext.monitor.channels import ChannelChooser
from pyhookext.statistics.masks import fits
from pyhookext.store.batches import Batch, copied
from pyhookext.store.layouts import Layout, LayoutFinder
from pyhookext.store.manifest import Stream
from pyhookext.store.passes import Runner, as_dense


class BatchRows(NamedTuple):
    """One stream's rows from one batch, on the model's device. The indices are on the host."""

    rows: Tensor
    samples: Tensor
    tokens: Tensor | None
    channel_dim: int | None

    @property
    def channels(self) -> int | None:
        return None if self.channel_dim is None else self.rows.size(self.channel_dim) or None


class Splitter:
    def __init__(
        self, runner: Runner, channels: ChannelChooser | None, batch_dim: int | None
    ) -> None:
        self.runner, self._channels = runner, channels
        self._finder = LayoutFinder(runner, batch_dim)
        # Whether a stream has a row per token, which its first batch settles.
        self.masked: dict[Stream, bool] = {}
        # The sites that have been found unfit to be stored, each with the reason.
        self.skipped: dict[Site, str] = {}

    def split(self, batch: Batch) -> dict[Stream, BatchRows]:
        """Runs the model."""
        size, mask, dense = len(batch.samples), batch.mask, {}
        if not size:
            return {}
        # Trial passes follow the first one, which may overwrite its inputs.
        inputs = batch.inputs if self.masked else copied(batch.inputs)
        for stream, tensor in self.runner.run(inputs).items():
            try:
                if stream[:2] not in self.skipped:
                    dense[stream] = as_dense(tensor, 0 if mask is None else mask.size(1))
            except InvalidTypeError as error:
                self._leave_out(stream, error)
        layouts = self._finder.find(batch, dense)
        for stream in (each for each in dense if each not in layouts):
            self._leave_out(stream, _misfit(stream, dense[stream], f"batch's {size} samples"))
        tensors = {s: layouts[s].by_sample(x, size) for s, x in dense.items() if s in layouts}
        if new := {s: x for s, x in tensors.items() if s not in self.masked}:
            self._settle_masking(batch, new, self._finder.with_tokens(batch, new, layouts))
        kept = {each: _kept(batch, each) for each in {self.masked[s] for s in tensors}}
        found = {}
        for stream, tensor in tensors.items():
            if self.masked[stream] and (mask is None or not fits(mask, tensor)):
                shape = (size,) if mask is None else tuple(mask.shape)
                self._leave_out(stream, _misfit(stream, tensor, f"mask's tokens, now {shape}"))
                continue
            positions, samples, tokens = kept[self.masked[stream]]
            rows = tensor if mask is None or tokens is None else tensor.flatten(0, mask.dim() - 1)
            if positions is not None:
                rows = rows.index_select(0, positions.to(rows.device, non_blocking=True))
            dim = self._channel_dim(stream, layouts[stream], tensor.dim() - rows.dim())
            found[stream] = BatchRows(rows.contiguous(), samples, tokens, dim)
        return found

    def _leave_out(self, stream: Stream, error: Error) -> None:
        """A layer's first tensor must fit the batch. Its others are left out if they do not."""
        if stream.name in self.runner.sites.kinds:
            raise error
        reason = self.skipped[stream[:2]] = str(error).partition(". ")[0] + "."
        notify(f"collect leaves out the {stream.at} {stream.name!r}. {reason}")

    def _settle_masking(self, batch: Batch, new: dict[Stream, Tensor], masked: set[Stream]) -> None:
        for stream, tensor in new.items():
            if batch.mask is not None and stream not in masked:
                if not (masked or any(self.masked.values())):
                    raise _misfit(stream, tensor, f"mask's shape {tuple(batch.mask.shape)}")
                notify(
                    f"The mask does not fit {stream}, of shape {tuple(tensor.shape)}. Its rows are "
                    "whole samples, with any padding."
                )
            self.masked[stream] = stream in masked

    def _channel_dim(self, stream: Stream, layout: Layout, flattened: int) -> int | None:
        layer = self.runner.sites.layer_of(stream.name)
        dim = self._channels.dim(layer, layout.ndim) if self._channels else None
        return None if dim is None else max(layout.moved(dim) - flattened, 0) or None


def _kept(batch: Batch, masked: bool) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """The places of the kept rows, or None for all, with their samples and tokens."""
    kept = batch.wanted[:, None]
    if masked and batch.mask is not None:
        kept = kept & batch.mask.flatten(1)
    places, columns = kept.nonzero().unbind(1)
    positions = None if len(places) == kept.numel() else places * kept.size(1) + columns
    return positions, batch.samples[places], columns.contiguous() if masked else None


def _misfit(stream: Stream, tensor: Tensor, expected: str) -> InvalidValueError:
    return InvalidValueError(
        f"Expected dimensions of {stream} that follow the {expected}, but found none in its shape "
        f"{tuple(tensor.shape)}. Choose another layer or mask, or say with batch_dim= which "
        "dimension of the input and of the layers holds the samples."
    )
