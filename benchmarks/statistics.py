"""`hx.stats` on one tensor and the difference of two, each with the first read of a figure."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import pyhookext as hx
from benchmarks.baselines import mean_norm_histc, same_difference, same_figures
from benchmarks.timing import Race, heading, row
from pyhookext.kernels import backends, native
from pyhookext.kernels.difference import difference

LARGE = 2**24


def read_stats(x: Tensor, histogram: bool | hx.Bins = True, **options: Any) -> float:
    return hx.stats(x, histogram=histogram, **options).mean


def against_torch(power: int) -> None:
    runners: dict[str, Callable[[Tensor], object]] = {
        "ours": read_stats,
        "moments": functools.partial(read_stats, histogram=False),
        "sum": torch.sum,
        "usual": mean_norm_histc,
        "same": same_figures,
    }
    large = 2**power == LARGE
    race = Race(runners, lambda: torch.randn(2**power), rounds={10: 501, 20: 51, 24: 7}[power])
    heading(f"hx.stats(x).mean, 2^{power} float32")
    row("all figures and the histogram", race.seconds("ours") * 1e6, "us")
    target = 1 if power == 10 else 0.1
    row("time over mean + norm + histc", race.ratio("ours", "usual"), at_most=target)
    speed_up = race.ratio("same", "ours")
    row(
        "speed-up over the same figures by torch ops", speed_up, at_least=25 if power > 10 else None
    )
    row("time over torch.sum", race.ratio("ours", "sum"), at_most=4 if large else None)
    row("the same, no histogram", race.ratio("moments", "sum"), at_most=1.2 if large else None)


def unusual_values(power: int) -> None:
    side = 2 ** (power // 2)
    later = torch.ones(side, side, dtype=torch.bool).triu(1)
    fills = {
        "half -inf, as a causal mask": (later, -math.inf),
        "half -inf, at random places": (torch.rand(side, side) < 0.5, -math.inf),
        "half finfo.min, as a causal mask": (later, torch.finfo().min),
        "a NaN in 1,000": (torch.rand(side, side) < 0.001, math.nan),
    }
    heading(f"hx.stats(x).mean, 2^{power} float32, time over clean data")
    for label, (mask, value) in fills.items():
        ratios = _against_float32(
            functools.partial(Tensor.masked_fill_, mask=mask.flatten(), value=value), power
        )
        row(label, ratios[True], at_most=1.5)
        row("... both without the histogram", ratios[False], at_most=1.5)


def by_input() -> None:
    inputs: dict[str, Callable[[Tensor], Tensor]] = {
        "bfloat16": lambda x: x.bfloat16(),
        "float16": lambda x: x.half(),
        "float64": lambda x: x.double(),
        "after ReLU": lambda x: x.relu(),
        "constant": lambda x: x.fill_(0.3),
        "channels-last": lambda x: x.view(64, 64, 64, 64).permute(0, 3, 1, 2),
        "narrow (1 +- 0.02)": lambda x: x * 0.02 + 1,
        "tiny (1e-30)": lambda x: x * 1e-30,
    }
    heading("hx.stats(x).mean, 2^24, time over that for normal float32")
    for label, shape in inputs.items():
        ratio = _against_float32(shape, 24, histograms=(True,))[True]
        row(label, ratio, at_most=1 if label.endswith("float16") else None)


def _against_float32(
    shape: Callable[[Tensor], Tensor], power: int, histograms: tuple[bool, ...] = (True, False)
) -> dict[bool, float]:
    """Both come from the same place: the cache if they fit in it, and otherwise memory."""
    inputs = {"it": shape(torch.randn(2**power)), "float32": torch.randn(2**power)}
    filler = torch.empty(2 * LARGE if 2**power == LARGE else 0)

    def run(name: str, histogram: bool, _: object) -> None:
        read_stats(inputs[name], histogram)

    runners = {f"{x} {h}": functools.partial(run, x, h) for x in inputs for h in histograms}
    race = Race(runners, filler.zero_, rounds=11 if len(filler) else 101)
    return {each: race.ratio(f"it {each}", f"float32 {each}") for each in histograms}


def by_instruction_set() -> None:
    def run(name: str, histogram: bool, x: Tensor) -> None:
        assert native.extension
        native.extension.use_instruction_set(name)
        read_stats(x, histogram)

    runners: dict[str, Callable[[Tensor], object]] = {
        f"{name}{'' if histogram else ', no histogram'}": functools.partial(run, name, histogram)
        for name in backends.cpu_backends()[:-1]
        for histogram in (True, False)
    }
    race = Race({**runners, "sum": torch.sum}, lambda: torch.randn(LARGE), rounds=7, warm_up=1)
    heading("hx.stats, 2^24 float32, time over torch.sum by instruction set")
    for label in runners:
        row(label, race.ratio(label, "sum"))


def two_tensors() -> None:
    a = torch.randn(LARGE)
    b, filler = a + 1e-3 * torch.randn(LARGE), torch.empty(2 * LARGE)
    later = torch.ones(2**12, 2**12, dtype=torch.bool).triu(1).flatten()
    others = {
        "against bfloat16": (a, b.bfloat16()),
        "against float64": (a, b.double()),
        "both half -inf": [x.masked_fill(later, -math.inf) for x in (a, b)],
        "both channels-last": [x.view(64, 64, 64, 64).permute(0, 3, 1, 2) for x in (a, b)],
        "one channels-last": (a.view(64, 64, 64, 64), b.view(64, 64, 64, 64).permute(0, 3, 1, 2)),
    }

    def run(a: Tensor, b: Tensor, _: object) -> float:
        return difference(a, b).norm_difference

    runners: dict[str, Callable[[Tensor], object]] = {
        name: functools.partial(run, *pair) for name, pair in {"ours": (a, b), **others}.items()
    }
    # Writing the filler takes the inputs out of the cache.
    race = Race({**runners, "dot": lambda _: a.dot(b).item()}, filler.zero_, rounds=11, warm_up=1)
    rivals = {"ours": runners["ours"], "same": lambda _: same_difference(a, b)}
    slow = Race(rivals, filler.zero_, rounds=3, warm_up=0)
    heading("The difference of two tensors, 2^24 float32")
    row("speed-up over the same figures by torch ops", slow.ratio("same", "ours"), at_least=10)
    row("time over torch.dot", race.ratio("ours", "dot"), at_most=1.3)
    for name in others:
        row(f"... {name}", race.ratio(name, "dot"))


if __name__ == "__main__":
    for power in (10, 20, 24):
        against_torch(power)
    for power in (20, 24):
        unusual_values(power)
    by_input()
    two_tensors()
    by_instruction_set()
