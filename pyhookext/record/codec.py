"""A record as named tensors, for every place that stores or sends one.

The names suit safetensors and `torch.load(weights_only=True)` alike. What is no number is JSON in a
tensor of bytes. Each column of moments is a tensor of its own, in the narrowest type that holds it.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyhookext.errors import Error, InvalidValueError, type_name
from pyhookext.hooks.sites import Sites
from pyhookext.kernels import moments, site_state
from pyhookext.kernels.binning import Binning, Bins, LogBins
from pyhookext.record.record import REMARKS, Record, RunEvent, RunInfo, SiteInfo
from pyhookext.record.rows import SiteRows, places_before

VERSION = 1
TABLES = ("history", "histograms", "channels")
_INTEGERS = (torch.uint8, torch.int16, torch.int32, torch.int64)


class DamagedRecordError(InvalidValueError):
    """Stored figures do not hold together."""


def encode(record: Record) -> dict[str, Tensor]:
    """Contiguous host tensors that share no memory."""
    header = {
        "version": VERSION,
        "run": {**record.run._asdict(), "binning": plain_binning(record.run.binning)},
        "chosen": record.chosen.as_dict(),
        "sites": [[*x.site, x.dtype, sorted(x.remarks), x.part] for x in record.sites],
        "events": record.events,
    }
    text = bytearray(json.dumps(header, separators=(",", ":")), "ascii")
    columns = {"onsets": record.onsets, **_split("totals", record.totals)}
    for name in TABLES:
        rows: SiteRows = getattr(record, name)
        columns |= {f"{name}.lengths": rows.lengths, f"{name}.keys": rows.keys}
        columns |= _split(name, rows.values)
    narrow = {name: _narrowed(column) for name, column in columns.items()}
    return {"header": torch.frombuffer(text, dtype=torch.uint8).clone(), **narrow}


def decode(tensors: Mapping[str, Tensor], source: str) -> Record:
    """`source` names what is being read, for the errors."""
    with reading(source):
        tables: Any = {name: decode_rows(tensors, name) for name in TABLES}
        return checked(replace(decode_totals(tensors, source), **tables))


def decode_totals(tensors: Mapping[str, Tensor], source: str) -> Record:
    """All but the `TABLES`."""
    record = decode_header(tensors["header"], source)
    return replace(record, totals=_joined(tensors, "totals"), onsets=_widened(tensors["onsets"]))


def decode_rows(tensors: Mapping[str, Tensor], name: str, sites: Tensor | None = None) -> SiteRows:
    """One of the `TABLES`. Given the places of some `sites`, no other's rows are touched."""
    fields = ("counts",) if name == "histograms" else moments.Moments._fields
    columns = {key: tensors[key] for key in (f"{name}.{x}" for x in ("keys", *fields))}
    lengths = _widened(tensors[f"{name}.lengths"])
    if (lengths < 0).any() or lengths.sum() != len(columns[f"{name}.keys"]):
        raise ValueError("a table's rows do not fit its sites")
    if sites is not None:
        rows = places_before(lengths.cumsum(0)[sites], lengths := lengths[sites])
        columns = {key: column[rows] for key, column in columns.items()}
    values = _widened(columns[f"{name}.counts"]) if len(fields) == 1 else _joined(columns, name)
    return SiteRows(lengths, _widened(columns[f"{name}.keys"]), values)


def decode_header(text: Tensor, source: str) -> Record:
    """The settings and the sites, with no figures."""
    header = json.loads(bytes(text.tolist()))
    check_version(header["version"], VERSION, source)
    sites = (site_info(*each) for each in header["sites"])
    record = Record.blank(run_info(header["run"]), Sites.from_dicts(header["chosen"]), sites)
    return replace(record, events=run_events(header.get("events", ())))


@contextlib.contextmanager
def reading(source: str) -> Iterator[None]:
    """Whatever goes wrong inside is put down to the data."""
    try:
        yield
    except Error:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
        OverflowError,
    ) as error:
        raise DamagedRecordError(
            f"{source} is damaged ({type_name(error)}: {error}). Use an earlier copy."
        ) from error


def check_version(found: object, newest: int, source: str) -> None:
    if isinstance(found, str):
        raise DamagedRecordError(
            f"{source} has the text {found[:20]!r} where the number of its version belongs. Use "
            "the file as pyhookext wrote it."
        )
    if found not in range(1, newest + 1):
        raise InvalidValueError(
            f"{source} is of version {found!r}, and this pyhookext reads up to {newest}. "
            "Upgrade pyhookext."
        )


def checked(record: Record) -> Record:
    """Raises `ValueError` unless the columns of a record that came from outside fit together."""
    count, binning = len(record.sites), record.run.binning
    shapes = record.totals.shape, record.onsets.shape
    if shapes != ((count, moments.WORDS), (count, 2, site_state.ONSET_WORDS)):
        raise ValueError(f"expected the figures of {count} sites, found {len(record.totals)}")
    if len(record.index) != count:
        raise ValueError("a site is listed twice")
    for rows in (record.history, record.histograms, record.channels):
        size = int(rows.lengths.sum())
        found = rows.lengths.shape, rows.keys.shape, len(rows.values)
        if found != ((count,), (size,), size) or (rows.lengths < 0).any() or (rows.keys < 0).any():
            raise ValueError("a table's rows do not fit its sites")
    if (record.histograms.keys >= (binning.n + 2 if binning else 0)).any():
        raise ValueError("a count lies outside the bins")
    return record


def plain_binning(binning: Binning | None) -> Any:
    if isinstance(binning, Bins):
        return [binning.n, binning.low, binning.high]
    return "log" if binning else None


def run_info(plain: Mapping[str, Any]) -> RunInfo:
    """Settings that are left out take their defaults."""
    bins = plain["binning"]
    binning = None if bins is None else LogBins() if bins == "log" else Bins(*bins)
    numbers: Any = {key: natural(plain[key]) for key in RunInfo._field_defaults if key in plain}
    return RunInfo(binning, **numbers)


def natural(value: object) -> int:
    if not (isinstance(value, int) and 0 <= value < 2**63):
        raise ValueError(f"expected a count, found {value!r}")
    return value


def run_events(plain: Any) -> tuple[RunEvent, ...]:
    return tuple(RunEvent(natural(step), str(topic), dict(rest)) for step, topic, rest in plain)


def site_info(name: Any, at: Any, dtype: Any, remarks: Any, part: Any = None) -> SiteInfo:
    part = None if part is None else tuple(map(int, part))
    return SiteInfo(str(name), str(at), str(dtype), frozenset(REMARKS.keys() & remarks), part)


def _split(name: str, values: Tensor) -> dict[str, Tensor]:
    columns = {"counts": values} if values.dim() == 1 else moments.unpack(values)._asdict()
    return {f"{name}.{field}": column for field, column in columns.items()}


def _joined(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    fields = [tensors[f"{name}.{field}"].cpu() for field in moments.Moments._fields]
    counts, reals = fields[: moments.COUNTS], fields[moments.COUNTS :]
    if any(each.dim() != 1 for each in fields) or any(x.dtype != torch.float64 for x in reals):
        raise ValueError(f"expected the {name} in columns, with reals in float64")
    return moments.pack(moments.Moments(*map(_widened, counts), *reals))


def _narrowed(column: Tensor) -> Tensor:
    dtype = column.dtype
    if not column.is_floating_point():
        largest = int(column.max()) if column.numel() else 0
        dtype = next(each for each in _INTEGERS if largest <= torch.iinfo(each).max)
    return column.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _widened(column: Tensor) -> Tensor:
    if column.dtype not in _INTEGERS:
        raise ValueError(f"expected integers, found {column.dtype}")
    return column.to("cpu", torch.int64, copy=True)
