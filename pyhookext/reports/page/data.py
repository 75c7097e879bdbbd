"""What the page draws. The histories get the room that the rest leaves."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyhookext.record.incident import Incident, incidents_of
from pyhookext.record.nonfinite import FORWARD_ATS
from pyhookext.record.record import BLOCK_OUTPUT, REMARKS, Record
from pyhookext.record.rows import integers
from pyhookext.reports import curves, experts, roles
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.page import packing, series, shapes
from pyhookext.reports.page.series import StepAxis

# In bytes: all data, and the most that each kind of series may take of that.
_SIZE, _HISTORY_SIZE, _CHANNELS_SIZE, _DRIFT_SIZE, _LOADS_SIZE = 9e6, 4.5e6, 1e6, 1e6, 3e5
_FEWEST_COLUMNS, _MOST_COLUMNS, _CURVE_COLUMNS, _LOAD_COLUMNS = 4, 400, 1000, 120
_MOST_CURVES = 8
_MOST_SENTENCES = 50
# After the first incidents, each stretch of the run shows one of a kind.
_FIRST_INCIDENTS, _INCIDENT_STRETCHES = 50, 200
# Past this many sites, each has fewer bars and no magnitudes.
_MANY_SITES, _BARS, _FEW_BARS = 12_000, 48, 16
_FIGURES = ("count", "mean", "std", "min", "max", "rms", "zeros", "nan", "posinf", "neginf")


def page_data(record: Record, findings: Sequence[Finding], other: Record | None) -> dict[str, Any]:
    records = [record, other] if other else [record]
    axis = StepAxis(records)
    # Selecting these would copy the histories, so the hidden sites stay and get no role.
    shown = record.at(BLOCK_OUTPUT, *record.chosen.ats)
    faulty = {(y.name, y.at) for x in findings if x.kind == "nonfinite" for y in (x, *x.others)}
    many, fine = len(record.sites) > _MANY_SITES, min(axis.most_columns, _CURVE_COLUMNS)
    data = {
        "run": {**record.run._asdict(), "binning": None},
        "remarks": REMARKS,
        "limits": {"unfolded": roles.MOST_UNFOLDED, "folded": roles.FEWEST_FOLDED},
        "findings": [_finding(record, each) for each in findings],
        **_incidents(records),
        "names": packing.coded(each.name for each in record.sites),
        "traits": packing.coded((x.dtype, *sorted(x.remarks)) for x in record.sites),
        "figures": {key: packing.doubles(record.figures[key]) for key in _FIGURES},
        "roles": roles.roles(record, shown),
        "bars": shapes.bars(record, _FEW_BARS if many else _BARS),
        "octaves": None if many else shapes.octaves(record),
        "channels": shapes.channels(record, _masks(record, faulty), _CHANNELS_SIZE),
        "drift": shapes.drift(record, _DRIFT_SIZE),
        "curveSteps": axis.spans(fine),
        "losses": _curves([curves.losses(each) for each in records], axis, fine),
        "rates": _curves([curves.learning_rates(each) for each in records], axis, fine),
        **_loads(record, axis),
    }
    room = min(_SIZE - len(json.dumps(data, separators=(",", ":"))), _HISTORY_SIZE)
    fitting = int(room / series.COLUMN_BYTES / max(len(record.sites) * len(records), 1))
    columns = min(max(fitting, _FEWEST_COLUMNS), _MOST_COLUMNS, axis.most_columns)

    def history(of: Record) -> str:
        """Of the sites of `record`, which the other run may lack."""
        masks = _masks(of, faulty)
        pooled = series.pooled(of.history, columns, lambda _, x: axis.column_of(x, columns), masks)
        pooled = torch.cat([pooled, pooled.new_full((1, *pooled.shape[1:]), math.nan)])
        return packing.floats(pooled[integers([of.index.get(x, -1) for x in record.index])])

    steps = {"series": series.SERIES, "steps": axis.spans(columns)}
    return {**data, **steps, "histories": list(map(history, records))}


def _masks(record: Record, faulty: set[tuple[str, str]]) -> Tensor:
    """The sites at which -inf is a mask."""
    return integers([x[1] in FORWARD_ATS and x not in faulty for x in record.index]).bool()


def _finding(record: Record, finding: Finding) -> dict[str, Any]:
    every = finding, *finding.others
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "advice": finding.is_advice,
        "step": finding.step,
        "places": [record.index.get((each.name, each.at)) for each in every],
        "sentences": [each.sentence for each in every[:_MOST_SENTENCES]],
    }


def _incidents(records: list[Record]) -> dict[str, Any]:
    shown: dict[object, dict[str, Any]] = {}
    by_run = [incidents_of(each) for each in records]
    for run, incidents in enumerate(by_run):
        for n, each in enumerate(incidents):
            stretch = (each.step or 0) * _INCIDENT_STRETCHES // max(records[run].run.steps, 1)
            key = (run, n) if n < _FIRST_INCIDENTS else (run, each.kind, stretch)
            if key not in shown:
                facts = {"run": run, "kind": each.kind, "step": each.step, "text": str(each)}
                shown[key] = {**facts, "place": _place_of(records[0], each)}
    return {"incidents": list(shown.values()), "incidentCount": sum(map(len, by_run))}


def _place_of(record: Record, incident: Incident) -> int | None:
    first = "grad_output" if incident.phase == "backward" else "output"
    sites = ((incident.name, at) for at in (first, *record.chosen.ats, BLOCK_OUTPUT))
    return next((record.index[site] for site in sites if site in record.index), None)


def _curves(by_run: list[list[curves.Curve]], axis: StepAxis, columns: int) -> list[dict[str, Any]]:
    return [
        {
            "label": curve.label,
            "run": run,
            "series": packing.floats(series.pooled_curve(curve, axis, columns)),
        }
        for run, some in enumerate(by_run)
        for curve in some[:_MOST_CURVES]
    ]


def _loads(record: Record, axis: StepAxis) -> dict[str, Any]:
    loads = experts.loads(record)
    fitting = int(_LOADS_SIZE / packing.FLOAT_BYTES / max(sum(len(x.shares) for x in loads), 1))
    columns = min(max(fitting, 1), _LOAD_COLUMNS, axis.most_columns)

    def described(load: experts.Load) -> dict[str, Any]:
        pooled = series.pooled_load(record, load, axis, columns) if columns > 1 else None
        by_step = None if pooled is None else packing.floats(pooled)
        return {"name": load.name, "shares": packing.floats(load.shares), "series": by_step}

    return {"loads": list(map(described, loads)), "loadSteps": axis.spans(columns)}
