"""A report as strict JSON, and back."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from pyhookext.errors import InvalidValueError
from pyhookext.hooks.sites import Sites
from pyhookext.kernels import moments
from pyhookext.kernels.binning import Binning, Bins, LogBins, edges
from pyhookext.record import codec
from pyhookext.record.incident import incidents_of
from pyhookext.record.nonfinite import first_nonfinite
from pyhookext.record.record import REMARKS, Record
from pyhookext.record.rows import SiteRows, integers, places_in_runs
from pyhookext.reports.findings.finding import Finding
from pyhookext.statistics.figures import FIGURES, figure

FORMAT, VERSION = "pyhookext.report", 1


def _head(record: Record, findings: Sequence[Finding]) -> dict[str, Any]:
    run, origin = record.run._asdict(), first_nonfinite(record)
    return {
        "bins": codec.plain_binning(run.pop("binning")),
        **run,
        "first_nonfinite": asdict(origin) if origin else None,
        "incidents": [each.details() for each in incidents_of(record)],
        "findings": [_plain_finding(each) for each in findings],
        "remarks": REMARKS,
    }


def _site_figures(record: Record) -> list[dict[str, Any]]:
    columns = _lists(record.figures)
    return [
        {
            "name": info.name,
            "at": info.at,
            "type": record.layer_type(place),
            "dtype": info.dtype,
            "remarks": sorted(info.remarks),
            **{key: columns[key][place] for key in FIGURES},
        }
        for place, info in enumerate(record.sites)
    ]


def write(record: Record, findings: Sequence[Finding], file: TextIO) -> None:
    """A site at a time, because the histories of all can take gigabytes as Python lists."""
    top = {"format": FORMAT, "version": VERSION, **_head(record, findings)}
    top |= {"chosen": record.chosen.as_dict(), "events": record.events}
    file.write(json.dumps(top, allow_nan=False)[:-1])
    sites, chosen = _site_figures(record), record.at(*record.chosen.ats)
    bounds = edges(record.run.binning) if record.run.binning else None
    for key, places in (("model", sorted({*range(len(sites))} - {*chosen})), ("sites", chosen)):
        file.write(f', "{key}": [')
        for place in places:
            channels = record.channels_of(place)
            site = {
                **sites[place],
                "histogram": None
                if bounds is None
                else _bins(bounds, *record.histograms.of(place)),
                "channels": None if channels is None else _lists(vars(channels)),
                "history": _lists(record.steps_of(place)),
                "onsets": record.onsets[place].tolist(),
            }
            file.write(("\n" if place == places[0] else ",\n") + json.dumps(site, allow_nan=False))
        file.write("\n]")
    file.write("}\n")


def read(path: Path) -> tuple[Record, tuple[Finding, ...]]:
    with codec.reading(str(path)):
        try:
            saved = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            raise codec.DamagedRecordError(
                f"{path} is damaged: line {error.lineno}, column {error.colno} is not valid JSON "
                f"({error.msg}). It may be cut short or edited. Use the file as it was saved."
            ) from error
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise InvalidValueError(
                f"Expected a report in {path}, but it holds other JSON. Pass a file that "
                "report.save wrote."
            )
        codec.check_version(saved["version"], VERSION, str(path))
        return codec.checked(_record(saved)), tuple(map(_finding, saved["findings"]))


def number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _lists(tensors: Mapping[str, Tensor]) -> dict[str, list[Any]]:
    return {
        key: values.tolist() if values.isfinite().all() else [*map(number, values.tolist())]
        for key, values in tensors.items()
    }


def _bins(bounds: Tensor, counters: Tensor, counts: Tensor) -> dict[str, Any]:
    below, above = counters == 0, counters == len(bounds)
    inside = counters[~(below | above)]
    lists = {"low": bounds[inside - 1], "high": bounds[inside], "counts": counts[~(below | above)]}
    return {**_lists(lists), "below": int(counts[below].sum()), "above": int(counts[above].sum())}


def _plain_finding(finding: Finding) -> dict[str, Any]:
    others = [_plain_finding(each) for each in finding.others]
    return {**vars(finding), "figure": number(finding.figure), "others": others}


def _finding(plain: Mapping[str, Any]) -> Finding:
    words: Any = {key: str(plain[key]) for key in ("kind", "severity", "name", "at", "sentence")}
    return Finding(
        **words,
        figure=math.inf if plain["figure"] is None else 0 + plain["figure"],
        channels=tuple(map(int, plain["channels"])),
        others=tuple(map(_finding, plain["others"])),
        step=None if plain.get("step") is None else int(plain["step"]),
    )


def _record(saved: Mapping[str, Any]) -> Record:
    """The first release wrote no `bins`, `chosen`, `events`, `model` or `onsets`."""
    sites = [*saved["sites"], *saved.get("model", ())]
    bins = saved["bins"] if "bins" in saved else codec.plain_binning(_binning_of(sites))
    run = codec.run_info({**saved, "binning": bins})
    infos = [codec.site_info(x["name"], x["at"], x["dtype"], x["remarks"]) for x in sites]
    record = Record.blank(run, Sites.from_dicts(saved.get("chosen") or _chosen_of(saved)), infos)
    for place, site in enumerate(sites):
        if "onsets" in site:
            record.onsets[place] = integers(site["onsets"])
        elif (origin := saved["first_nonfinite"]) and infos[place].site == (
            origin["name"],
            origin["at"],
        ):
            record.onsets[place, 0] = integers([1, origin["step"], 0, 0, 0])

    def table(key: str) -> tuple[Tensor, Tensor]:
        blocks = [site[key] or dict.fromkeys(FIGURES, ()) for site in sites]
        columns = {name: [x for block in blocks for x in block[name]] for name in FIGURES}
        return integers([len(block["count"]) for block in blocks]), _words(columns)

    (steps, history), (widths, channels) = table("history"), table("channels")
    return replace(
        record,
        events=codec.run_events(saved.get("events", ())),
        totals=_words({name: [site[name] for site in sites] for name in FIGURES}),
        history=SiteRows(
            steps, integers([x for s in sites for x in s["history"]["step"]]), history
        ),
        channels=SiteRows(widths, places_in_runs(widths), channels),
        histograms=_histograms(sites, run.binning) if run.binning else record.histograms,
    )


def _words(columns: Mapping[str, Sequence[Any]]) -> Tensor:
    """The moments that give these figures."""
    count, *counts = (integers(columns[x]) for x in ("count", "zeros", "nan", "posinf", "neginf"))
    finite = count - sum(counts[1:])

    def reals(name: str, missing: float = 0) -> Tensor:
        values = [missing if each is None else each for each in columns[name]]
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    mean, rms, std = reals("mean"), reals("rms"), reals("std", math.inf).where(finite > 1, 0)
    spread = std * ((finite - 1).clamp(min=0).double() / finite.clamp(min=1)).sqrt()
    # Where the std is past the range of float64, the RMS is not.
    spread = spread.where(spread.isfinite(), rms * (1 - (mean / rms).square()).clamp(min=0).sqrt())
    rest = mean, spread, reals("l1", math.inf), reals("min"), reals("max")
    result = moments.Moments._make([finite, *counts, *rest])
    # Of the neighbours within rounding, the one that gives the saved figures to the bit.
    for direction in (-math.inf, math.inf):
        candidate = spread
        for _ in range(3):
            candidate = candidate.nextafter(torch.full_like(spread, direction)).clamp(min=0)
            tried = result._replace(spread=candidate)
            misses = [
                (figure(x, "std") != std) * 2 + (figure(x, "rms") != rms) for x in (tried, result)
            ]
            result = result._replace(spread=candidate.where(misses[0] < misses[1], result.spread))
    return moments.pack(result)


def _histograms(sites: Sequence[Any], binning: Binning) -> SiteRows:
    bounds, counters, counts, lengths = edges(binning), [], [], []
    for bins in (site["histogram"] for site in sites):
        middles = bounds.new_tensor(bins["low"]) / 2 + bounds.new_tensor(bins["high"]) / 2
        counters += [0, *torch.searchsorted(bounds, middles).tolist(), len(bounds)]
        counts += [bins["below"], *bins["counts"], bins["above"]]
        lengths.append(len(bins["counts"]) + 2)
    rows = SiteRows(integers(lengths), integers(counters), integers(counts))
    return rows.where(rows.values > 0)


def _binning_of(sites: Sequence[Any]) -> Binning | None:
    """Equal bins are known only as far as values fell into them."""
    histograms = [site["histogram"] for site in sites if site["histogram"] is not None]
    pairs = {pair for each in histograms for pair in zip(each["low"], each["high"], strict=True)}
    if not histograms:
        return None
    if not any(x["below"] or x["above"] for x in histograms) and pairs <= set(
        itertools.pairwise(edges(LogBins()).tolist())
    ):
        return LogBins()
    if not pairs:
        return None
    (low, next_edge), high = min(pairs), max(pairs)[1]
    return Bins(round((high - low) / (next_edge - low)), low, high)


def _chosen_of(saved: Mapping[str, Any]) -> dict[str, Any]:
    sites = saved["sites"]
    return {
        "ats": [each["at"] for each in (*sites, *saved["findings"])] or ["output"],
        "layers": [(site["name"], site["type"]) for site in sites if site["type"]],
        "parameters": [site["name"] for site in sites if site["at"].startswith("param")],
    }
