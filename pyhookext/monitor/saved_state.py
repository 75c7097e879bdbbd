"""A monitor's record as plain containers, which `torch.load(weights_only=True)` opens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from pyhookext.errors import InvalidValueError, type_name
from pyhookext.hooks.sites import Sites
from pyhookext.kernels import moments, site_state
from pyhookext.monitor.parameters import PARAMETER_ATS
from pyhookext.record import codec
from pyhookext.record.record import Record
from pyhookext.record.rows import SiteRows, integers

FORMAT, VERSION = "pyhookext.monitor", 2
_SOURCE = "This monitor state"


def encode(record: Record, rank: int) -> dict[str, Any]:
    head = {"format": FORMAT, "version": VERSION, "step": record.run.steps, "rank": rank}
    return {**head, "record": codec.encode(record)}


def decode(state: Any) -> tuple[Record, int]:
    """The record, and the rank that saved it."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise InvalidValueError(
            f"Expected a monitor's state_dict(), but found another {type_name(state)}."
        )
    codec.check_version(state.get("version"), VERSION, _SOURCE)
    with codec.reading(_SOURCE):
        is_first = state["version"] == 1
        record = _version_1(state) if is_first else codec.decode(state["record"], _SOURCE)
        run = record.run._replace(steps=codec.natural(state["step"]))
        return replace(record, run=run), codec.natural(state["rank"])


def _version_1(state: Mapping[str, Any]) -> Record:
    """It has a dictionary per site, and onsets without counts."""
    sites = state["sites"]
    infos = [
        codec.site_info(*(x[key] for key in ("name", "at", "dtype", "remarks")))._replace(
            part=tuple(x["shard"]) if x["at"] in PARAMETER_ATS else None
        )
        for x in sites
    ]
    run = codec.run_info({"binning": state["bins"]})
    record = Record.blank(run, Sites.from_dicts({"ats": [each.at for each in infos]}), infos)

    def table(key: str, width: int) -> SiteRows:
        blocks = [integers([], 0, width) if x[key] is None else x[key].cpu() for x in sites]
        rows = torch.cat([integers([], 0, width), *blocks])
        if rows.dtype != torch.int64:
            raise ValueError(f"expected the {key} in int64, found {rows.dtype}")
        return SiteRows(integers([len(each) for each in blocks]), rows[:, 0], rows[:, 1:])

    history, counts = table("history", site_state.ENTRY_WORDS), table("counts", 2)
    for place, site in enumerate(sites):
        record.totals[place] = site["moments"].cpu().view(torch.int64).view(moments.WORDS)
        for kind, onset in enumerate(site["onsets"]):
            if onset:
                step, order = map(codec.natural, onset)
                steps, words = history.of(place)
                held = words[steps == step, moments.NONFINITE].sum(0).tolist()
                record.onsets[place, kind] = integers([order, step, *held])
    channels = SiteRows.numbered(
        [x["channels"] if x["channels"] is None else x["channels"].cpu() for x in sites]
    )
    histograms = replace(counts, values=counts.values[:, 0])
    return codec.checked(replace(record, history=history, histograms=histograms, channels=channels))
