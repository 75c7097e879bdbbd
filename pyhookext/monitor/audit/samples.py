"""A few fixed values of each parameter and its gradient, before and after one step."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyhookext import torch_internals
from pyhookext.monitor.parameters import Found, has_values
from pyhookext.record.rows import integers

# Enough to know an RMS within a fifth, which is all that the thresholds ask.
_VALUES = 128
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# FSDP1 hides the shapes. A piece of this size is taken for a square matrix.
_FLAT_MATRIX = 1024


class Sampled(NamedTuple):
    """A trainable parameter, as the host knows it."""

    name: str
    # The `id` of the tensor that an optimizer would have, and its version.
    holder: int
    version: int
    # None if it is in no group.
    group: int | None
    # The `id` and the version of its gradient, if it has one.
    gradient: tuple[int, int] | None
    dtype: torch.dtype
    # How many inputs each output sums. It is 0 for a vector, such as a bias or a norm's scale.
    fan_in: float


class Change(NamedTuple):
    """What a step did to the sample of one parameter."""

    of: Sampled
    # The RMS of the weights before the step, and that of their update.
    size: float
    update: float
    # How many values had a gradient, and how many of those stayed as they were.
    pushed: float
    unchanged: float
    # These differ if the values do.
    weights_sum: float
    gradient_sum: float
    # For experts that are stacked in one tensor, which of them had a gradient.
    experts: list[bool]


class SampledStep:
    def __init__(
        self, step: int, found: Found, optimizer: torch.optim.Optimizer, rates: list[float | None]
    ) -> None:
        self.step, self.rates = step, rates
        # Whether the optimizer makes many moves in one step, as L-BFGS does.
        self.searches = False
        self.parameters: list[Sampled] = []
        self._found: Found | None = found
        # A fused optimizer learns on the device that a GradScaler wants this step skipped.
        overflow = getattr(optimizer, "found_inf", None)
        self._overflow = [overflow.clone()] if isinstance(overflow, Tensor) else []
        # One concatenation for each device and dtype, of the parameters at these places.
        self._places: dict[Any, list[int]] = {}
        self._rows: dict[int, Sampled] = {}
        self._lengths: dict[int, int] = {}
        self._experts: dict[int, Tensor] = {}
        with torch.no_grad():
            self._before = self._sample(found, optimizer)

    def _sample(self, found: Found, optimizer: torch.optim.Optimizer) -> list[Tensor]:
        groups = {id(x): n for n, each in enumerate(optimizer.param_groups) for x in each["params"]}
        weights, slopes = {}, {}
        columns = zip(found.listing, found.holders, found.values(), found.gradients(), strict=True)
        for place, (parameter, holder, value, gradient) in enumerate(columns):
            if not holder.requires_grad or (local := _local(value)) is None:
                continue
            fan_in: float = math.prod(value.shape[1:]) if value.dim() > 1 else 0
            if parameter.part and not fan_in and local.numel() >= _FLAT_MATRIX:
                fan_in = 0 if hasattr(value, "placements") else math.sqrt(local.numel())
            identity = id(holder), torch_internals.version(holder), groups.get(id(holder))
            mark = (
                None if gradient is None else (id(holder.grad), torch_internals.version(gradient))
            )
            self._rows[place] = Sampled(parameter.name, *identity, mark, local.dtype, fan_in)
            self._places.setdefault((local.device, local.dtype), []).append(place)
            weights[place] = _strided(local)
            self._lengths[place] = weights[place].numel()
            if (slope := _local(gradient)) is None or _layout(slope) != _layout(local):
                # Unknown, which is not the same as zero.
                slopes[place] = torch.full_like(weights[place], math.nan)
                continue
            slopes[place] = _strided(slope)
            if slope.dim() == 3 and "expert" in parameter.name:
                self._experts[place] = slope[:, :: max(1, slope.size(1) // 8)].any((1, 2))
        self.parameters = list(self._rows.values())
        return [*self._joined(weights), *self._joined(slopes)]

    def _joined(self, samples: dict[int, Tensor]) -> list[Tensor]:
        return [torch.cat([samples[n] for n in places]) for places in self._places.values()]

    def finish(self) -> list[Tensor]:
        """Call after the update. Returns what `changes` needs on the host."""
        assert self._found is not None
        values, self._found = self._found.values(), None
        with torch.no_grad():
            after = self._joined({n: _strided(_plain(values[n])) for n in self._rows})
        return [*self._before, *after, *self._experts.values(), *self._overflow]

    def changes(self, tensors: list[Tensor]) -> list[Change]:
        """In the model's order. There are none if the step was skipped."""
        count = len(self._places)
        if not count or (self._overflow and tensors[-1].item()):
            return []
        places = [place for each in self._places.values() for place in each]
        lengths = integers([self._lengths[place] for place in places])
        values = torch.cat([each.double() for each in tensors[: 3 * count]])
        if len(values) != 3 * sum(self._lengths.values()):
            return []  # The optimizer has resized a parameter.
        before, gradient, after = values.view(3, -1)
        update, pushed = after - before, gradient != 0
        known = pushed & ~gradient.isnan()
        terms = [before.square(), update.square(), pushed, known & (update == 0), before, gradient]
        sums = before.new_zeros(len(terms), len(places))
        sums.index_add_(1, torch.repeat_interleave(lengths), torch.stack(terms))
        sums[:2].div_(lengths).sqrt_()
        experts = {n: x.tolist() for n, x in zip(self._experts, tensors[3 * count :], strict=False)}
        rows = dict(zip(places, sums.T.tolist(), strict=True))
        return [Change._make((x, *rows[n], experts.get(n, []))) for n, x in self._rows.items()]


def _plain(tensor: Tensor) -> Tensor:
    return (
        tensor if type(tensor) in (nn.Parameter, Tensor) else torch_internals.local_tensor(tensor)
    )


def _local(tensor: Tensor | None) -> Tensor | None:
    """This rank's values, if they are real numbers that lie in memory as they are."""
    if tensor is None or tensor.dtype not in _DTYPES or tensor.layout is not torch.strided:
        return None
    if type(tensor) not in (nn.Parameter, Tensor):
        if not has_values(tensor):
            return None
        if torch_internals.has_own_dispatch(tensor := _plain(tensor)):
            return None
    if tensor.is_meta or tensor.is_nested or not (count := tensor.numel()):
        return None
    # It may be expanded, or its memory freed between uses.
    end = (tensor.storage_offset() + count) * tensor.itemsize
    return tensor if end <= tensor.untyped_storage().nbytes() else None


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.shape, tensor.is_contiguous() or tensor.stride()


def _strided(tensor: Tensor) -> Tensor:
    """A view. Its stride is odd, so that it does not follow one column."""
    count = tensor.numel()
    return tensor.as_strided((min(count, _VALUES),), (max(1, (count // _VALUES - 1) | 1),))
