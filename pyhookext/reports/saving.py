"""A report as a file: the page, JSON or CSV."""

import csv
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TextIO, TypeAlias

from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.files import file_errors, replacing
from pyhookext.record.record import Record
from pyhookext.reports import json_format, page
from pyhookext.reports.findings.finding import Finding
from pyhookext.statistics.figures import FIGURES
from pyhookext.text import inert_cell

_Writer: TypeAlias = Callable[[Record, Sequence[Finding], TextIO], object]


def checked_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"Expected a path such as 'run.html', but found {type_name(path)}.")
    if Path(path).suffix.lower() not in _WRITERS:
        raise InvalidValueError(
            f"Expected a path that ends in .html, .json or .csv, but found {os.fspath(path)!r}. "
            "The ending chooses the format."
        )
    return Path(path).expanduser()


def save(record: Record, findings: Sequence[Finding], path: str | os.PathLike[str]) -> None:
    target = checked_path(path)
    with file_errors("write", target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(target) as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
        ):
            _WRITERS[target.suffix.lower()](record, findings, file)


def _write_page(record: Record, findings: Sequence[Finding], file: TextIO) -> None:
    file.write(page.render(record, findings))


def _write_csv(record: Record, findings: Sequence[Finding], file: TextIO) -> None:
    kinds: dict[tuple[str, str], dict[str, None]] = {}
    for listed in findings:
        for each in (listed, *listed.others):
            kinds.setdefault((each.name, each.at), {})[each.kind] = None
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["name", "at", "type", "dtype", *FIGURES, "remarks", "findings"])
    columns = [record.figures[key].tolist() for key in FIGURES]
    for place in record.at(*record.chosen.ats):
        info = record.sites[place]
        words = map(inert_cell, (*info.site, record.layer_type(place), info.dtype))
        numbers = ("" if math.isnan(column[place]) else column[place] for column in columns)
        marks = sorted(info.remarks), kinds.get(info.site, ())
        writer.writerow([*words, *numbers, *map(" ".join, marks)])


_WRITERS: dict[str, _Writer] = {
    ".html": _write_page,
    ".json": json_format.write,
    ".csv": _write_csv,
}
