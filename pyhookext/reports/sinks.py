"""Where `watch(to=...)` sends each recorded step."""

import functools
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

import torch

from pyhookext.errors import InvalidTypeError, type_name, warn_without_raising
from pyhookext.hooks.sites import Site
from pyhookext.kernels.binning import edges as bin_edges
from pyhookext.record.record import Record
from pyhookext.reports.table import label
from pyhookext.text import printable

# Takes the step's number, and the record of that step alone. It never raises.
Send: TypeAlias = Callable[[int, Record], None]
# Counts and edges.
_Bars: TypeAlias = tuple[list[int], list[float]]

_SCALARS = ("count", "zeros", "nan", "posinf", "neginf", "mean", "std", "min", "max", "rms", "l2")
_BARS = 64
# W&B takes 512, and two are for the tails.
_MOST_BARS = 510
# W&B splits the name of an axis at dots.
_WANDB_AXIS = "hx_step"


def sender_for(to: Any) -> Send | None:
    """Sinks are told by their methods, so that no library is imported to check."""
    if to is None:
        return None
    if not isinstance(to, type):
        if hasattr(to, "add_histogram_raw"):
            return _Guarded(functools.partial(_to_tensorboard, to))
        if hasattr(to, "define_metric"):
            return _Guarded(_ToWandb(to))
        if callable(to):
            return _Guarded(functools.partial(_to_function, to))
    found = f"the class {to.__name__}" if isinstance(to, type) else type_name(to)
    raise InvalidTypeError(
        "Expected to= to be a TensorBoard SummaryWriter, a W&B run or a function of "
        f"(step, stats), but found {found}. Pass SummaryWriter(folder) or wandb.init(), say."
    )


class _Guarded:
    """Keeps trying after a failure, since a full disk or a lost connection may recover."""

    def __init__(self, send: Send) -> None:
        self._send, self._warned = send, False

    def __call__(self, step: int, record: Record) -> None:
        try:
            self._send(step, record)
        except Exception as error:
            if not self._warned:
                self._warned = True
                warn_without_raising(
                    f"The to= sink failed in step {step} ({type_name(error)}: {error}). Training "
                    "goes on, and further failures of this sink are not reported."
                )


def _to_function(function: Callable[..., object], step: int, record: Record) -> None:
    function(step, {site: record.stats(place) for site, place in record.index.items()})


def _to_tensorboard(writer: Any, step: int, record: Record) -> None:
    for site, figures, histogram in _sites(record):
        for tag, value in _scalars(site, figures).items():
            writer.add_scalar(tag, value, step)
        if histogram:
            counts, edges = histogram
            finite = sum(counts)
            sums = figures["mean"] * finite, figures["l2"] * figures["l2"]
            # The empty first bucket gives the lowest edge, as a bucket has only an upper limit.
            writer.add_histogram_raw(
                _tag(site, "histogram"),
                *(figures["min"], figures["max"], finite, *sums),
                *(edges, [0, *counts], step),
            )


class _ToWandb:
    """Joins the row that the user's own `log` calls are filling, so their step is left alone."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._open_row: int | None = None
        self._ats: set[str] = set()

    def __call__(self, step: int, record: Record) -> None:
        import wandb

        run = self._run.run if isinstance(self._run, ModuleType) else self._run
        if run is None:
            raise RuntimeError("no W&B run is active. Call wandb.init() first")
        for at in sorted({at for _, at in record.index} - self._ats):
            run.define_metric(f"hx.{at}/*", step_metric=_WANDB_AXIS)
            self._ats.add(at)
        row: dict[str, Any] = {_WANDB_AXIS: step}
        for site, figures, histogram in _sites(record):
            row.update(_scalars(site, figures))
            if histogram:
                ready: Any = histogram
                row[_tag(site, "histogram")] = wandb.Histogram(np_histogram=ready)
        # Nobody has ended the row of the step before, which this one would overwrite.
        if run.step == self._open_row:
            run.log({}, commit=True)
        run.log(row, commit=False)
        self._open_row = run.step


def _tag(site: Site, figure: str) -> str:
    return f"hx.{site[1]}/{printable(label(site[0]))}/{figure}"


def _scalars(site: Site, figures: dict[str, float]) -> dict[str, float]:
    """With no finite value, the counts are all that there is to send."""
    return {_tag(site, key): value for key, value in figures.items() if math.isfinite(value)}


def _sites(record: Record) -> Iterator[tuple[Site, dict[str, float], _Bars | None]]:
    columns = {key: record.figures[key].tolist() for key in _SCALARS}
    for (site, place), bars in zip(record.index.items(), _histograms(record), strict=True):
        yield site, {key: column[place] for key, column in columns.items()}, bars


def _histograms(record: Record) -> Iterator[_Bars | None]:
    """The user's bins or equal bars, and one more for each tail that holds anything."""
    binning, places = record.run.binning, range(len(record.sites))
    if binning is None or not places:
        yield from (None for _ in places)
        return
    if binning.n <= _MOST_BARS:
        counts = torch.stack([record.state(place).counters for place in places])  # type: ignore[misc]
        inner = bin_edges(binning).expand(len(places), -1)
    else:
        inner = record.estimate(places, lambda each: each.bar_edges(_BARS))
        counts = record.estimate(places, lambda each: each.rebinned(each.bar_edges(_BARS)))
        # Whole numbers that still add up.
        counts = (
            counts.cumsum(1).round().long().diff(prepend=torch.zeros_like(counts[:, :1]).long())
        )
    ends = record.moments.min.tolist(), record.moments.max.tolist()
    for low, high, heights, edges in zip(*ends, counts.tolist(), inner.tolist(), strict=True):
        bars = zip(heights, [low, *edges], [*edges, high], strict=True)
        kept = [x for n, x in enumerate(bars) if x[0] or (0 < n < len(edges) and x[1] < x[2])]
        yield ([x[0] for x in kept], [kept[0][1], *(x[2] for x in kept)]) if any(heights) else None
