"""The time and the memory of hx.compare."""

import copy
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import pyhookext as hx
from benchmarks.models import distilgpt2, forward
from benchmarks.timing import Race, anonymous_bytes, heading, row

DEPTH, WIDTH = 40, 64
MIB = 2**20


def peak_growth(work: Callable[[], object]) -> int:
    """By how many bytes the process grows at most while it does the work."""
    start, sizes, done = anonymous_bytes(), [0], threading.Event()

    def poll() -> None:
        while not done.is_set():
            sizes.append(anonymous_bytes())
            time.sleep(0.002)

    poller = threading.Thread(target=poll)
    poller.start()
    try:
        work()
    finally:
        done.set()
        poller.join()
    return max(sizes) - start


def comparing(
    reference: nn.Module, candidate: nn.Module, *, same: bool, **options: Any
) -> Callable[[Tensor], None]:
    def run(x: Tensor) -> None:
        result = hx.compare(reference, candidate, x, **options)
        if result.same != same:
            raise RuntimeError(f"Not the verdict that was to be timed:\n{result}")

    return run


def transposed(model: nn.Module, suffix: str) -> nn.Module:
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if name.endswith(suffix):
            weight.data = weight.data.T.contiguous()
    return model


def encoder(depth: int) -> nn.Module:
    layers = (
        nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, norm_first=True) for _ in range(depth)
    )
    return nn.Sequential(*layers).eval()


def real_model() -> None:
    work = distilgpt2()
    model, twin = work.model, copy.deepcopy(work.model)
    heading(f"compare on {work.name}: peak memory beyond the two models")
    comparing(model, twin, same=True)(work.make_input()[:, :2])
    float64 = 8 * sum(each.numel() for each in model.parameters())
    row("a float64 copy of the model would take", float64 / MIB, "MiB")
    few = peak_growth(lambda: comparing(model, twin, same=True)(work.make_input()[:, :4]))
    row("for 2x4 tokens, over that copy", few / float64, at_most=0.25)
    whole = peak_growth(lambda: comparing(model, twin, same=True)(work.make_input()))
    row("for 2x128 tokens, most of it copies of the logits", whole / MIB, "MiB")

    runners = {
        "bare": forward(model),
        "an equal model": comparing(model, twin, same=True),
        "every attention's square weight transposed": comparing(
            model, transposed(model, "attn.c_proj.weight"), same=False
        ),
        "its bfloat16 self": comparing(model, copy.deepcopy(model).bfloat16(), same=True),
    }
    race = Race(runners, work.make_input, rounds=3, warm_up=1)
    heading("The same, in bare forward passes")
    for name in list(runners)[1:]:
        row(f"against {name}", race.ratio(name, "bare"), at_most=12)


def budget() -> None:
    heading(f"compare on {DEPTH} transformer layers and 2,048 tokens: peak memory")
    model, x = encoder(DEPTH), torch.randn(256, 8, WIDTH)
    for label, options in (("max_bytes=16 MiB", {"max_bytes": 16 * MIB}), ("the default", {})):
        run = functools.partial(comparing(model, model, same=True, **options), x)
        row(f"with {label}", peak_growth(run) / MIB, "MiB")


def depth() -> None:
    heading(f"compare on {10 * DEPTH} transformer layers, over the time for {DEPTH}")
    shallow, deep = encoder(DEPTH), encoder(10 * DEPTH)
    for label, suffix in (("equal", "none"), ("a fault in every layer", "out_proj.weight")):
        runners = {
            name: comparing(model, transposed(model, suffix), same=suffix == "none")
            for name, model in (("shallow", shallow), ("deep", deep))
        }
        race = Race(runners, lambda: torch.randn(16, 2, WIDTH), rounds=3, warm_up=0)
        row(label, race.ratio("deep", "shallow"), at_most=12)


if __name__ == "__main__":
    real_model()
    budget()
    depth()
