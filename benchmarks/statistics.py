"""`hx.stats` on one tensor."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import pyhookext as hx
from benchmarks.baselines import mean_norm_histc, same_figures
from benchmarks.timing import Race, heading, row
from pyhookext.kernels import backends, native

LARGE = 2**24
moments_only = functools.partial(hx.stats, histogram=False)


def against_torch(power: int) -> None:
    runners: dict[str, Callable[[Tensor], object]] = {
        "ours": hx.stats,
        "moments": moments_only,
        "sum": torch.sum,
        "usual": mean_norm_histc,
        "same": same_figures,
    }
    race = Race(runners, lambda: torch.randn(2**power))
    large = 2**power == LARGE
    heading(f"hx.stats, 2^{power} float32")
    row("all figures and the histogram", race.seconds("ours") * 1e3, "ms")
    row("speed-up over mean + norm + histc", race.ratio("usual", "ours"), at_least=10)
    row("speed-up over the same figures by torch ops", race.ratio("same", "ours"), at_least=25)
    row("time over torch.sum", race.ratio("ours", "sum"), at_most=4 if large else None)
    row("the same, no histogram", race.ratio("moments", "sum"), at_most=1.2 if large else None)


def by_input() -> None:
    inputs: dict[str, Callable[[Tensor], Tensor]] = {
        "bfloat16": lambda x: x.bfloat16(),
        "float16": lambda x: x.half(),
        "float64": lambda x: x.double(),
        "after ReLU": lambda x: x.relu(),
        "constant": lambda x: x.fill_(0.3),
        "channels-last": lambda x: x.view(64, 64, 64, 64).permute(0, 3, 1, 2),
        "narrow (1 +- 0.02)": lambda x: x * 0.02 + 1,
        "a NaN in every block": lambda x: x.index_fill_(0, torch.arange(0, LARGE, 999), torch.nan),
    }
    heading("hx.stats, 2^24, time over that for normal float32")
    for label, shape in inputs.items():
        ratio = _against_float32(shape)
        row(label, ratio, at_most=1 if label.endswith("float16") else None)


def _against_float32(shape: Callable[[Tensor], Tensor]) -> float:
    def make_pair() -> tuple[Tensor, Tensor]:
        pair = shape(torch.randn(LARGE)), torch.randn(LARGE)
        torch.ones(2 * LARGE).sum()  # Evicts both, so that neither is favoured.
        return pair

    runners = {"it": lambda pair: hx.stats(pair[0]), "float32": lambda pair: hx.stats(pair[1])}
    return Race(runners, make_pair, rounds=9, warm_up=1).ratio("it", "float32")


def by_instruction_set() -> None:
    def run(name: str, histogram: bool, x: Tensor) -> None:
        assert native.extension
        native.extension.use_instruction_set(name)
        hx.stats(x, histogram=histogram)

    runners: dict[str, Callable[[Tensor], object]] = {
        f"{name}{'' if histogram else ', no histogram'}": functools.partial(run, name, histogram)
        for name in backends.cpu_backends()[:-1]
        for histogram in (True, False)
    }
    race = Race({**runners, "sum": torch.sum}, lambda: torch.randn(LARGE), rounds=11)
    heading("hx.stats, 2^24 float32, time over torch.sum by instruction set")
    for label in runners:
        row(label, race.ratio(label, "sum"))


if __name__ == "__main__":
    against_torch(20)
    against_torch(24)
    by_input()
    by_instruction_set()
