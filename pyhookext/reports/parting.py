"""The step and the layer where two runs part."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from pyhookext.hooks.sites import Site
from pyhookext.kernels import moments
from pyhookext.record.record import BLOCK_OUTPUT, LEARNING_RATE, MODEL_INPUT, Record
from pyhookext.record.rows import SiteRows, integers
from pyhookext.reports.findings.columns import GRADIENT_ATS, in_execution_order
from pyhookext.reports.findings.finding import subject
from pyhookext.reports.report import Report

# Runs with the same seed part at their first difference. On a GPU they differ by rounding from the
# start, and with other seeds by noise, so each degree is told. "any" also covers what is no layer.
Degree: TypeAlias = Literal["any", "layer", "clear", "far"]
# Merging in another order changes the last bits of float64.
_SAME, _ROUNDING, _CLEAR = 1e-12, 1e-5, 1e-2
# Far apart is this ratio, beyond so many of the usual changes between steps, for so many steps.
_FAR, _CHANGES, _LASTS, _MUCH_FURTHER = 2, 6, 3, 3
_ROWS_AT_ONCE, _FEWEST_STEPS_AT_ONCE = 2**18, 64


class _Parting(NamedTuple):
    step: int
    site: Site
    # As a share of the larger RMS.
    gap: float
    figures: str


def partings(runs: Sequence[Report], labels: Sequence[str]) -> list[str]:
    """A few sentences about two runs, from every step and site that both have."""
    ours, theirs = (each._totals for each in runs)
    sites = _shared_sites(ours, theirs)
    if not sites:
        return [f"{labels[0]} and {labels[1]} have no layer in common, so they are not compared."]
    scaled = ours.run.scaled or theirs.run.scaled
    found: dict[Degree, _Parting] = {}
    first, last = math.inf, -1
    for steps, judged, pair in _blocks(runs, sites):
        first, last = min(first, int(steps[0])), int(steps[-1])
        gaps, parted = _judge(sites, pair, scaled)
        for degree, cells in parted.items():
            if degree not in found and len(places := cells[:, :judged].T.nonzero()):
                column, row = places[0].tolist()
                figures = _figures([x[row, column] for x in pair], labels)
                gap = float(gaps[row, column])
                found[degree] = _Parting(int(steps[column]), sites[row], gap, figures)
        if "far" in found:
            break
    if last < 0:
        return [f"{labels[0]} and {labels[1]} have no recorded step in common."]
    lines = _sentences(found, int(first), last)
    only = {x for x in ours.index.keys() ^ theirs.index.keys() if x[1] in ours.chosen.ats}
    return lines + [f"Sites that only one of them has are left out: {len(only):,}."] * bool(only)


def _shared_sites(ours: Record, theirs: Record) -> list[Site]:
    """In the order of a step."""
    shared = (x for x in ours.index if x in theirs.index and x[1] != BLOCK_OUTPUT)
    late = {LEARNING_RATE: 1, "param_update": 2}
    sites = sorted(in_execution_order(ours, shared), key=lambda site: late.get(site[1], 0))
    return sites if any(at in ours.chosen.ats for _, at in sites) else []


def _blocks(
    runs: Sequence[Report], sites: list[Site]
) -> Iterator[tuple[Tensor, int, list[Tensor]]]:
    """Some common steps, how many of them no later block has, and each run's [site, step, word]."""
    infos = [each._totals.run for each in runs]
    every, end = max(x.every for x in infos), min(x.steps for x in infos)
    stride = max(_ROWS_AT_ONCE // len(sites), _FEWEST_STEPS_AT_ONCE) * min(x.every for x in infos)
    for start in range(0, end, stride):
        wanted = range(start, start + stride + _LASTS * every)
        tables = [each._history(sites, wanted) for each in runs]
        ours, theirs = (each.keys.unique() for each in tables)
        if len(steps := ours[torch.isin(ours, theirs)]):
            yield steps, int((steps < start + stride).sum()), [_dense(x, steps) for x in tables]


def _dense(rows: SiteRows, steps: Tensor) -> Tensor:
    rows = rows.where(torch.isin(rows.keys, steps))
    words = rows.values.new_zeros(len(rows.lengths), len(steps), moments.WORDS)
    words[rows.sites, torch.searchsorted(steps, rows.keys)] = rows.values
    return words


def _judge(
    sites: list[Site], pair: list[Tensor], scaled: bool
) -> tuple[Tensor, dict[Degree, Tensor]]:
    """[site, step] of the gaps, and of where they reach each degree."""
    a, b = map(moments.unpack, pair)
    layers = integers([at not in (LEARNING_RATE, MODEL_INPUT) for _, at in sites]).bool()[:, None]
    backward = integers([at in GRADIENT_ATS for _, at in sites]).bool()[:, None]
    # A GradScaler overflows on purpose, in each run at steps of its own.
    excused = backward & scaled
    faulty = [each.nan + each.posinf > 0 for each in (a, b)]
    ran = (moments.count_of(a) > 0) & (moments.count_of(b) > 0)
    broken = (faulty[0] != faulty[1]) & ran & ~excused
    finite = (a.finite > 0) & (b.finite > 0) & ~(faulty[0] | faulty[1])

    sizes = torch.stack([x.mean.hypot(x.spread).where(finite, math.nan) for x in (a, b)])
    gaps = (a.mean - b.mean).abs().maximum((a.spread - b.spread).abs()) / sizes.amax(0)
    gaps = gaps.nan_to_num(0).masked_fill(broken, math.inf)
    logs = sizes.log()
    changes = functional.pad(logs.diff().abs(), (0, 1), value=math.nan)
    usual = changes.nanmedian(-1).values.nan_to_num(0).amax(0)[:, None]
    distance = (logs[0] - logs[1]).abs() / (_CHANGES * usual).clamp(min=math.log(_FAR))
    apart = functional.pad(distance > 1, (0, _LASTS - 1), value=False)
    # One step is enough if it is much further, but not for gradients, which have long tails.
    far = apart.unfold(1, _LASTS, 1).all(2) | ((distance > _MUCH_FURTHER) & ~backward)
    return gaps, {
        "any": gaps > _SAME,
        "layer": (gaps > _SAME) & layers,
        "clear": (gaps > _CLEAR) & layers,
        "far": (far | broken) & layers,
    }


def _figures(pair: list[Tensor], labels: Sequence[str]) -> str:
    """The one that differs most, in enough digits to show it."""
    a, b = (moments.Moments(*moments.unpack_to_numbers(each)) for each in pair)
    for each, label in zip((a, b), labels, strict=True):
        if each.nan + each.posinf:
            return f"it holds NaN or infinity only in {label}"
    name, x, y = max(
        ("mean" if a.finite > 1 else "value", float(a.mean), float(b.mean)),
        ("standard deviation", float(a.spread), float(b.spread)),
        key=lambda each: abs(each[1] - each[2]),
    )
    digits = next((n for n in range(3, 17) if f"{x:.{n}g}" != f"{y:.{n}g}"), 17)
    return f"its {name} is {x:.{digits}g} in {labels[0]} and {y:.{digits}g} in {labels[1]}"


def _sentences(found: dict[Degree, _Parting], first: int, last: int) -> list[str]:
    if not found:
        return [f"The runs are the same in all steps that both recorded, from {first} to {last}."]
    earliest = found["any"]
    if earliest.gap < _ROUNDING:
        opening = "The runs first differ, by no more than rounding could,"
    else:
        opening = "The runs differ from the start," if earliest.step == first else "The runs part"
    leads: dict[Degree, str] = {
        "any": opening,
        "layer": "The layers follow",
        "clear": f"They first differ by {_CLEAR:.0%}",
        "far": "They move far apart",
    }
    lines: list[str] = []
    told = None
    for degree, lead in leads.items():
        if (each := found.get(degree)) and each != told:
            name, at = each.site
            where = subject(name, at.removeprefix("model_")).removeprefix("The ")
            where = f"learning rate of group {name}" if at == LEARNING_RATE else where
            lines.append(f"{lead} in step {each.step}, at the {where}: {each.figures}.")
            told = each
    if "far" not in found:
        limit = (
            f"moves far apart (by {_FAR} times)" if "clear" in found else f"differs by {_CLEAR:.0%}"
        )
        lines.append(f"Up to step {last}, no layer {limit}.")
    return lines
