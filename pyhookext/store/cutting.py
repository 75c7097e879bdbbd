"""Cuts the tensors of a pass into rows: samples, or the tokens that the mask keeps."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext.checkpoints.ranks import whole
from pyhookext.errors import InvalidTypeError, InvalidValueError, Notice
from pyhookext.hooks.selection import Named
from pyhookext.hooks.sites import Site, Sites
from pyhookext.monitor.channels import ChannelChooser
from pyhookext.statistics.masks import fits
from pyhookext.statistics.values import dense_whole
from pyhookext.store.feed import Batch
from pyhookext.store.fingerprints import row_salts
from pyhookext.store.manifest import Shard, Stream


class Selection(NamedTuple):
    """The kept positions among a tensor's leading `depth` dimensions. All on the host."""

    depth: int
    # None where all are kept.
    positions: Tensor | None
    samples: Tensor
    tokens: Tensor | None
    salts: Tensor


class Piece(NamedTuple):
    """One stream's rows from one batch, on the model's device."""

    rows: Tensor
    selection: Selection
    channel_dim: int | None


class Cutter:
    """Whether a stream has a row per token is settled by its first batch, even across runs."""

    def __init__(
        self, sites: Sites, chosen: Named, channels: ChannelChooser | None, earlier: Iterable[Shard]
    ) -> None:
        self._sites, self._chosen, self._channels = sites, chosen, channels
        self._masked: dict[Stream, bool] = {}
        self.skipped: dict[Site, str] = {}
        for shard in earlier:
            self._masked.update({stream: part.masked for stream, part in shard.parts.items()})
            self.skipped.update(shard.skipped)

    def cut(self, batch: Batch, tensors: dict[Stream, Tensor]) -> dict[Stream, Piece]:
        dense = self._storable(batch, tensors)
        mask = batch.mask
        new = {s: mask is not None and fits(mask, dense[s]) for s in dense if s not in self._masked}
        if mask is not None and new and not any([*self._masked.values(), *new.values()]):
            stream = next(iter(new))
            raise _misfit(stream, dense[stream], f"the mask's shape {tuple(mask.shape)}")
        for stream, masked in new.items():
            self._announce(stream, dense[stream], left_unmasked=mask is not None and not masked)
        self._masked.update(new)
        selections = {
            masked: _select(batch, mask if masked else None)
            for masked in {self._masked[stream] for stream in dense}
        }
        return {s: self._piece(s, x, selections[self._masked[s]]) for s, x in dense.items()}

    def _storable(self, batch: Batch, tensors: dict[Stream, Tensor]) -> dict[Stream, Tensor]:
        """A layer's first tensor must fit the batch. Its others are left out if they do not."""
        dense = {}
        for stream, tensor in tensors.items():
            if stream[:2] in self.skipped:
                continue
            try:
                dense[stream] = self._fitted(stream, tensor, batch)
            except (InvalidTypeError, InvalidValueError) as error:
                if stream.name in self._chosen:
                    raise
                reason = self.skipped[stream[:2]] = str(error).partition(". ")[0] + "."
                _notice(f"collect leaves out the {stream.at} {stream.name!r}. {reason}")
        return dense

    def _fitted(self, stream: Stream, tensor: Tensor, batch: Batch) -> Tensor:
        tensor = dense_whole(_padded(tensor, batch.mask) if tensor.is_nested else whole(tensor))
        if not fits(batch.wanted, tensor):
            raise _misfit(stream, tensor, f"the batch's {len(batch.wanted)} samples")
        if self._masked.get(stream) and (batch.mask is None or not fits(batch.mask, tensor)):
            shape = (len(batch.wanted),) if batch.mask is None else tuple(batch.mask.shape)
            raise _misfit(stream, tensor, f"the mask's tokens as before, now {shape}")
        return tensor

    def _announce(self, stream: Stream, tensor: Tensor, *, left_unmasked: bool) -> None:
        if left_unmasked:
            _notice(
                f"The mask does not fit the {stream.at} of {stream.name!r}, of shape "
                f"{tuple(tensor.shape)}. Its rows are whole samples, with any padding."
            )
        if tensor.dim() == 3 and not getattr(self._chosen.get(stream.name), "batch_first", True):
            _notice(
                f"{stream.name!r} has batch_first=False, but collect takes the first dimension "
                "for the samples."
            )

    def _piece(self, stream: Stream, tensor: Tensor, selection: Selection) -> Piece:
        rows = tensor.flatten(0, selection.depth - 1)
        if selection.positions is not None:
            rows = rows.index_select(0, selection.positions.to(rows.device, non_blocking=True))
        layer = self._sites.layer_of(stream.name)
        dim = self._channels.dim(layer, tensor.dim()) if self._channels else None
        in_row = None if dim is None or dim < selection.depth else dim - selection.depth + 1
        return Piece(rows.contiguous(), selection, in_row)


def _select(batch: Batch, mask: Tensor | None) -> Selection:
    kept = batch.wanted[:, None] if mask is None else batch.wanted[:, None] & mask.flatten(1)
    places, columns = kept.nonzero().unbind(1)
    samples, tokens = batch.samples[places], None if mask is None else columns.contiguous()
    positions = None if len(places) == kept.numel() else places * kept.size(1) + columns
    depth = 1 if mask is None else mask.dim()
    return Selection(depth, positions, samples, tokens, row_salts(samples, tokens))


def _padded(nested: Tensor, mask: Tensor | None) -> Tensor:
    """nn.TransformerEncoder takes the padding out of its layers' tensors when it evaluates."""
    padded: Tensor = torch.nested.to_padded_tensor(nested, 0.0)
    if mask is None or padded.dim() < 2 or padded.size(1) >= mask.size(1):
        return padded
    missing = padded.new_zeros(len(padded), mask.size(1) - padded.size(1), *padded.shape[2:])
    return torch.cat([padded, missing], 1)


def _misfit(stream: Stream, tensor: Tensor, expected: str) -> InvalidValueError:
    return InvalidValueError(
        f"Expected the {stream.at} of {stream.name!r} to start with {expected}, but found the "
        f"shape {tuple(tensor.shape)}. Choose a layer whose tensors do, or change the mask."
    )


def _notice(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)
