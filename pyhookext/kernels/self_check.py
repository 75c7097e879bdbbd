"""A small run of every native kernel on a device, against the torch path on the host."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyhookext import torch_internals
from pyhookext.kernels import moments, native, site_state
from pyhookext.kernels.accumulate_in_torch import Extras, accumulate_in_torch
from pyhookext.kernels.binning import Binning, Bins, LogBins, bins_argument
from pyhookext.kernels.difference_in_torch import WORDS, Record, difference_in_torch
from pyhookext.kernels.state import State, zero_words
from pyhookext.kernels.streams import refuse_while_capturing
from pyhookext.kernels.workspace import new_workspace

_HOST = torch.device("cpu")
# Enough for several blocks to meet, and too few for torch to start threads on the host.
_ROWS, _COLUMNS = 1000, 32
_checking = threading.Lock()


class _Case(NamedTuple):
    dtype: torch.dtype
    view: Callable[[Tensor], Tensor]
    binning: Binning | None
    channel_dim: int | None = None
    # A mask where there are channels, and otherwise a loss scale.
    extra: bool = True


_STATISTICS = {
    "float32": _Case(torch.float32, lambda x: x.flatten()[1:], LogBins()),
    "float16": _Case(torch.float16, lambda x: x, Bins(50, -2, 3)),
    "bfloat16 rows": _Case(torch.bfloat16, lambda x: x.view(25, 20, -1), LogBins(), 1),
    "float32 columns": _Case(torch.float32, lambda x: x[:, :20], None, 1),
    "float64": _Case(torch.float64, lambda x: x[:, ::3], LogBins()),
    "bfloat16 pairs": _Case(torch.bfloat16, lambda x: x, LogBins(), extra=False),
    "bfloat16 column pairs": _Case(torch.bfloat16, lambda x: x, LogBins(), 1, extra=False),
}
_COPIES: dict[str, tuple[Callable[[Tensor], Tensor], torch.dtype]] = {
    "a cast": (lambda x: x, torch.bfloat16),
    "a permuted copy": (lambda x: x.view(2, 4, 5, 10, -1).permute(4, 3, 2, 1, 0), torch.float32),
}


@functools.cache
def failure(device: torch.device) -> str | None:
    """What is wrong with the kernels on `device`. The first call waits for the device."""
    refuse_while_capturing(device)
    with _checking, _undisturbed(device):
        try:
            wrong = next(_wrong_answers(device), None)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return str(error).strip().partition("\n")[0]
    return wrong and f"they gave a wrong answer for {wrong}"


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """The first use may come from inside any model, even one that has forbidden syncs."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_internals.without_dispatch_modes())
        stack.enter_context(torch.inference_mode(False))
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield


def _wrong_answers(device: torch.device) -> Iterator[str]:
    # No random numbers, which would change the user's.
    values = torch.arange(_ROWS * _COLUMNS, dtype=torch.float32, device=_HOST).sin().mul(4)
    values[::5], values[7], values[1_001], values[-3] = 0, math.nan, math.inf, -math.inf
    values, workspace = values.view(_ROWS, _COLUMNS), new_workspace(device)

    def natively(x: Tensor, state: State, order: int, extras: Extras) -> None:
        bins = bins_argument(state.binning)
        native.accumulate(x, state.words, state.counters, order, *bins, *extras, workspace)

    for name, case in _STATISTICS.items():
        x = values.to(case.dtype)
        found = _one_step(x.to(device), case, natively, _end_step_natively)
        expected = _one_step(x, case, accumulate_in_torch, site_state.end_step_in_torch)
        if not all(map(_agree, found, expected)):
            yield name
    if not _many_agree(values, device, workspace):
        yield "many tensors"
    if not _differences_agree(values, device, workspace):
        yield "a difference"
    for name, (view, dtype) in _COPIES.items():
        x = view(values.to(device))
        slots = torch.zeros(2, x.numel(), dtype=dtype, device=device)
        cursor = zero_words(device, 2)
        native.store(x, slots, cursor, 1)
        copied = slots[1].cpu().allclose(view(values).to(dtype).flatten(), 0, 0, equal_nan=True)
        if not copied or cursor.tolist() != [1, 0]:
            yield name


def _many_agree(values: Tensor, device: torch.device, workspace: Tensor) -> bool:
    # The first takes several blocks on the device, and is read once on the host.
    tensors = [values.expand(5, -1, -1), values[0].bfloat16(), values[1, :3].half()]
    words = zero_words(device, len(tensors), moments.WORDS)
    counters = [zero_words(device, LogBins.n + 2) for _ in tensors]
    dense = [values.to(device).repeat(5, 1), *(x.to(device) for x in tensors[1:])]
    native.accumulate_many(dense, words, range(len(dense)), counters, 0, 0, 0, 0, None, workspace)
    for x, row, counts in zip(tensors, words.cpu(), counters, strict=True):
        expected = State.empty(_HOST, LogBins())
        accumulate_in_torch(x, expected, 0, Extras())
        found = [*moments.unpack(row), counts.cpu()]
        if not all(map(_agree, found, [*expected.moments, expected.counters])):
            return False
    return True


def _differences_agree(values: Tensor, device: torch.device, workspace: Tensor) -> bool:
    words = zero_words(device, WORDS)
    for a, b in (
        (values, values.flip(0).bfloat16()),
        (values.double().mul(1e200).T, values.half().T.contiguous()),
        (values[:99].nan_to_num(0, 0, 0).char(), values[:99]),
    ):
        native.difference(a.to(device), b.to(device), words, workspace)
        pairs = zip(Record.read(words), Record.read(difference_in_torch(a, b)), strict=True)
        if not all(math.isclose(*pair, rel_tol=1e-7, abs_tol=1e-12) for pair in pairs):
            return False
    return True


def _end_step_natively(accounts: Tensor, history: Tensor, every: int) -> None:
    native.end_step([accounts], [history], every)


def _one_step(
    values: Tensor,
    case: _Case,
    add: Callable[[Tensor, State, int, Extras], None],
    end_step: Callable[[Tensor, Tensor, int], None],
) -> list[Tensor]:
    """Every field of the state afterwards."""
    device, x, dim = values.device, case.view(values), case.channel_dim
    accounts = zero_words(device, 1, site_state.WORDS)
    counters = zero_words(device, case.binning.n + 2) if case.binning else None
    extras = Extras(torch.full((1,), 0.5, dtype=torch.float32, device=device))
    if dim is not None:
        mask = torch.arange(len(x), device=_HOST) % 3 != 1
        extras = Extras(None, mask.to(device), zero_words(device, x.size(dim), moments.WORDS), dim)
    if not case.extra:
        extras = extras._replace(loss_scale=None, mask=None)
    add(x, State(accounts[0], counters, case.binning), 1, extras)
    end_step(accounts, zero_words(device, 1, 1, site_state.ENTRY_WORDS), 2)

    words = accounts[0].cpu()
    fields = [*moments.unpack(words[site_state.ENDED]), words[site_state.NAN_OR_POSINF :]]
    if extras.channels is not None:
        fields += moments.unpack(extras.channels.cpu())
    return fields if counters is None else [*fields, counters.cpu()]


def _agree(found: Tensor, expected: Tensor | None) -> bool:
    assert expected is not None
    if found.is_floating_point():
        return found.allclose(expected, rtol=1e-5, atol=1e-5)
    return found.equal(expected)
