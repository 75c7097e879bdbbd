"""A report as a file: the page, JSON or CSV."""

import csv
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from torch import Tensor

from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.files import file_errors, replacing
from pyhookext.reports import page, plain
from pyhookext.reports.contents import FIGURES, Contents, Row
from pyhookext.reports.findings.finding import Finding
from pyhookext.text import inert_cell

FORMAT, VERSION = "pyhookext.report", 1

_Writer: TypeAlias = Callable[[Contents, Sequence[Finding], TextIO], object]


def checked_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"Expected a path such as 'run.html', but found {type_name(path)}.")
    if Path(path).suffix.lower() not in _WRITERS:
        raise InvalidValueError(
            f"Expected a path that ends in .html, .json or .csv, but found {os.fspath(path)!r}. "
            "The ending chooses the format."
        )
    return Path(path).expanduser()


def save(contents: Contents, findings: Sequence[Finding], path: str | os.PathLike[str]) -> None:
    target = checked_path(path)
    with file_errors("write", target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(target) as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
        ):
            _WRITERS[target.suffix.lower()](contents, findings, file)


def _write_page(contents: Contents, findings: Sequence[Finding], file: TextIO) -> None:
    file.write(page.render(contents, findings))


def _write_json(contents: Contents, findings: Sequence[Finding], file: TextIO) -> None:
    """A site at a time, because the histories of all can take gigabytes as Python lists."""
    head = {"format": FORMAT, "version": VERSION, **plain.overview(contents, findings)}
    file.write(json.dumps(head, allow_nan=False).removesuffix("}") + ', "sites": [')
    for place, row in enumerate(contents.rows.values()):
        site = {
            **plain.site(row),
            "histogram": _occupied_bins(row),
            "channels": None if row.channels is None else _columns(vars(row.channels)),
            "history": _columns(row.history),
        }
        file.write(("," if place else "") + "\n" + json.dumps(site, allow_nan=False))
    file.write("\n]}\n")


def _occupied_bins(row: Row) -> dict[str, Any] | None:
    if (histogram := row.stats.histogram) is None:
        return None
    used, edges = histogram.counts > 0, histogram.edges
    bins = {"low": edges[:-1][used], "high": edges[1:][used], "counts": histogram.counts[used]}
    return {**_columns(bins), "below": histogram.below, "above": histogram.above}


def _columns(tensors: dict[str, Tensor]) -> dict[str, list[Any]]:
    return {
        key: values.tolist() if values.isfinite().all() else [*map(plain.number, values.tolist())]
        for key, values in tensors.items()
    }


def _write_csv(contents: Contents, findings: Sequence[Finding], file: TextIO) -> None:
    kinds: dict[tuple[str, str], dict[str, None]] = {}
    for listed in findings:
        for each in (listed, *listed.others):
            kinds.setdefault((each.name, each.at), {})[each.kind] = None
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["name", "at", "type", "dtype", *FIGURES, "remarks", "findings"])
    for site, row in contents.rows.items():
        words = map(inert_cell, (row.name, row.at, row.layer_type, row.record.dtype))
        figures = (getattr(row.stats, key) for key in FIGURES)
        numbers = ("" if math.isnan(value) else value for value in figures)
        writer.writerow([*words, *numbers, " ".join(row.remarks), " ".join(kinds.get(site, ()))])


_WRITERS: dict[str, _Writer] = {".html": _write_page, ".json": _write_json, ".csv": _write_csv}
