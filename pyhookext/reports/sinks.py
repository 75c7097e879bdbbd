"""Where `watch(to=...)` sends each recorded step."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeAlias

import torch

from pyhookext.errors import InvalidTypeError, Notice, type_name
from pyhookext.hooks.sites import Site
from pyhookext.reports.contents import distribution_of, finite_count, label
from pyhookext.statistics.stats import Stats
from pyhookext.text import printable

# Takes the step's number, and the statistics of that step alone. It never raises.
Send: TypeAlias = Callable[[int, Mapping[Site, Stats]], None]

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
            return _Guarded(to)
    found = f"the class {to.__name__}" if isinstance(to, type) else type_name(to)
    raise InvalidTypeError(
        "Expected to= to be a TensorBoard SummaryWriter, a W&B run or a function of "
        f"(step, stats), but found {found}. Pass SummaryWriter(folder) or wandb.init(), say."
    )


class _Guarded:
    """Keeps trying after a failure, since a full disk or a lost connection may recover."""

    def __init__(self, send: Send) -> None:
        self._send, self._warned = send, False

    def __call__(self, step: int, stats: Mapping[Site, Stats]) -> None:
        try:
            self._send(step, stats)
        except Exception as error:
            if not self._warned:
                self._warned = True
                warn_without_raising(
                    f"The to= sink failed in step {step} ({type_name(error)}: {error}). Training "
                    "goes on, and further failures of this sink are not reported."
                )


def warn_without_raising(message: str) -> None:
    """Not even `-W error` may turn a lost log line into a lost run."""
    try:
        warnings.warn(message, Notice, stacklevel=2)
    except Notice as notice:
        warnings.showwarning(notice, Notice, __file__, 0)


def _to_tensorboard(writer: Any, step: int, sites: Mapping[Site, Stats]) -> None:
    for site, stats in sites.items():
        for tag, value in _scalars(site, stats).items():
            writer.add_scalar(tag, value, step)
        if histogram := _histogram(stats):
            counts, edges = histogram
            finite = finite_count(stats)
            # The empty first bucket gives the lowest edge, as a bucket has only an upper limit.
            writer.add_histogram_raw(
                _tag(site, "histogram"),
                *(stats.min, stats.max, finite, stats.mean * finite, stats.l2 * stats.l2),
                *(edges, [0, *counts], step),
            )


class _ToWandb:
    """Joins the row that the user's own `log` calls are filling, so their step is left alone."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._open_row: int | None = None
        self._ats: set[str] = set()

    def __call__(self, step: int, sites: Mapping[Site, Stats]) -> None:
        import wandb

        run = self._run.run if isinstance(self._run, ModuleType) else self._run
        if run is None:
            raise RuntimeError("no W&B run is active. Call wandb.init() first")
        for at in sorted({at for _, at in sites} - self._ats):
            run.define_metric(f"hx.{at}/*", step_metric=_WANDB_AXIS)
            self._ats.add(at)
        row: dict[str, Any] = {_WANDB_AXIS: step}
        for site, stats in sites.items():
            row.update(_scalars(site, stats))
            if histogram := _histogram(stats):
                ready: Any = histogram
                row[_tag(site, "histogram")] = wandb.Histogram(np_histogram=ready)
        # Nobody has ended the row of the step before, which this one would overwrite.
        if run.step == self._open_row:
            run.log({}, commit=True)
        run.log(row, commit=False)
        self._open_row = run.step


def _tag(site: Site, figure: str) -> str:
    return f"hx.{site[1]}/{printable(label(site[0]))}/{figure}"


def _scalars(site: Site, stats: Stats) -> dict[str, float]:
    """With no finite value, the counts are all that there is to send."""
    values = {key: getattr(stats, key) for key in _SCALARS}
    return {_tag(site, key): value for key, value in values.items() if math.isfinite(value)}


def _histogram(stats: Stats) -> tuple[list[int], list[float]] | None:
    """Counts and edges: the user's bins or equal bars, and one more for each tail."""
    histogram, values = stats.histogram, distribution_of(stats)
    if histogram is None or values is None:
        return None
    if len(histogram.counts) <= _MOST_BARS:
        counts, edges = histogram.counts.tolist(), histogram.edges.tolist()
        if histogram.below:
            counts, edges = [histogram.below, *counts], [stats.min, *edges]
        if histogram.above:
            counts, edges = [*counts, histogram.above], [*edges, stats.max]
        return counts, edges
    low, high = stats.quantile([0.001, 0.999]).tolist()
    parts = torch.linspace(0, 1, _BARS + 1, dtype=torch.float64, device="cpu")
    inner = (low * (1 - parts) + high * parts).unique()
    inner = inner[(inner > stats.min) & (inner < stats.max)][:, None]
    shares = ((inner - values.lows) / (values.highs - values.lows)).nan_to_num(0).clamp(0, 1)
    below = (shares * values.counts).sum(1) + (inner[:, 0] > 0) * inner.new_tensor(values.zeros)
    ends = [0, *below.round().long().tolist(), values.total]
    counts = [after - before for before, after in itertools.pairwise(ends)]
    return counts, [stats.min, *inner[:, 0].tolist(), stats.max]
