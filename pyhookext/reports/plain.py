"""What the JSON file and the page share, as values that strict JSON can hold."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pyhookext.reports.contents import FIGURES, Contents, Row
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.snapshot import REMARKS


def overview(contents: Contents, findings: Sequence[Finding]) -> dict[str, Any]:
    snapshot, origin = contents.snapshot, contents.first_nonfinite
    return {
        "steps": snapshot.steps,
        "every": snapshot.every,
        "ranks": snapshot.ranks,
        "scaled": snapshot.scaled,
        "first_nonfinite": asdict(origin) if origin else None,
        "findings": [_finding(each) for each in findings],
        "remarks": REMARKS,
    }


def site(row: Row) -> dict[str, Any]:
    return {
        "name": row.name,
        "at": row.at,
        "type": row.layer_type,
        "dtype": row.record.dtype,
        "remarks": row.remarks,
        **{key: number(getattr(row.stats, key)) for key in FIGURES},
    }


def number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        **vars(finding),
        "figure": number(finding.figure),
        "others": [_finding(each) for each in finding.others],
    }
