"""A monitor's records as plain containers, which `torch.load(weights_only=True)` opens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyhookext.errors import InvalidValueError, type_name
from pyhookext.hooks.sites import Site
from pyhookext.kernels import moments, site_state
from pyhookext.kernels.binning import Binning, Bins
from pyhookext.kernels.state import State
from pyhookext.kernels.statement import Onset, Onsets, Statement
from pyhookext.reports.snapshot import REMARKS, Records, SiteRecord

FORMAT, VERSION = "pyhookext.monitor", 1


class Saved(NamedTuple):
    records: Records
    step: int
    rank: int


def encode(saved: Saved, binning: Binning | None) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "step": saved.step,
        "rank": saved.rank,
        "bins": _bins(binning),
        "sites": [_encode_site(*each) for each in sorted(saved.records.items())],
    }


def decode(state: Any, binning: Binning | None) -> Saved:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise InvalidValueError(
            f"Expected a monitor's state_dict(), but found another {type_name(state)}."
        )
    if state.get("version") != VERSION:
        raise InvalidValueError(
            f"Expected a monitor state of version {VERSION}, but found {state.get('version')!r}. "
            "Upgrade pyhookext."
        )
    if state.get("bins") != _bins(binning):
        raise InvalidValueError(
            f"Expected a state with the bins {_bins(binning)!r}, but found {state.get('bins')!r}. "
            "Pass watch the histogram= that the state was made with."
        )
    try:
        records = dict(_decode_site(each, binning) for each in state["sites"])
        return Saved(records, _natural(state["step"]), _natural(state["rank"]))
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        raise InvalidValueError(
            f"This monitor state is damaged ({type_name(error)}: {error}). Load an earlier one."
        ) from error


def _bins(binning: Binning | None) -> Any:
    if isinstance(binning, Bins):
        return [binning.n, binning.low, binning.high]
    return "log" if binning else None


def _encode_site(site: Site, record: SiteRecord) -> dict[str, Any]:
    state, counts = record.statement.state, None
    if state.counters is not None:
        occupied = state.counters.nonzero().flatten()
        counts = torch.stack([occupied, state.counters[occupied]], 1)
    # Cloned, because saving a view saves all the memory behind it.
    return {
        "name": site[0],
        "at": site[1],
        "dtype": record.dtype,
        "remarks": sorted(record.remarks),
        "shard": list(record.shard),
        "moments": state.words.clone(),
        "counts": counts,
        "channels": None if state.channels is None else state.channels.clone(),
        "history": record.statement.history.clone(),
        "onsets": [each and list(each) for each in record.statement.onsets],
    }


def _decode_site(saved: Mapping[str, Any], binning: Binning | None) -> tuple[Site, SiteRecord]:
    counters, channels = None, saved["channels"]
    if binning:
        counters = torch.zeros(binning.n + 2, dtype=torch.int64, device="cpu")
        counters.index_add_(0, *_rows(saved["counts"], 2).unbind(1))
    state = State(
        _rows(saved["moments"][None], moments.WORDS)[0],
        counters,
        binning,
        channels=None if channels is None else _rows(channels, moments.WORDS),
    )
    onsets = Onsets(*(each and Onset(*map(_natural, each)) for each in saved["onsets"]))
    statement = Statement(state, _rows(saved["history"], site_state.ENTRY_WORDS), onsets)
    remarks = frozenset(saved["remarks"]) & set(REMARKS)
    record = SiteRecord(statement, str(saved["dtype"]), remarks, tuple(saved["shard"]))
    return (str(saved["name"]), str(saved["at"])), record


def _rows(tensor: Tensor, width: int) -> Tensor:
    if tensor.dtype != torch.int64 or tensor.dim() != 2 or tensor.size(1) != width:
        raise ValueError(f"expected int64 rows of {width}, found {tensor.dtype} {[*tensor.shape]}")
    return tensor.to("cpu", copy=True).contiguous()


def _natural(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"expected a count, found {value!r}")
    return value
