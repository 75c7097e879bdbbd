"""What a monitor that stays on adds to training."""

import statistics
import time
from typing import Any

import torch
from torch import nn

import pyhookext as hx
from benchmarks import models
from benchmarks.baselines import hook_leaves, mean_norm_histc
from benchmarks.timing import Race, anonymous_bytes, heading, keep_freed_memory, row

EVERY = 50


def training_step(workload: models.Workload, rounds: int) -> None:
    """The warm-up takes step 0, so a sampling monitor's timed steps are all cheap ones."""
    options: dict[str, Any] = {
        "ours": {},
        "unbinned": {"histogram_every": EVERY},
        "skipped": {"every": EVERY},
    }
    copies = {name: workload.copy() for name in ("bare", "python", *options)}
    optimizers = {name: torch.optim.AdamW(each.parameters(), 1e-5) for name, each in copies.items()}
    for name, optimizer in optimizers.items():
        optimizer.state = optimizers["bare"].state  # As with the weights, all read the same memory.
        if name in options:
            hx.watch(copies[name], optimizer=optimizer, **options[name])
    hook_leaves(copies["python"], mean_norm_histc, gradients=True)
    runners = {name: models.training_step(copies[name], optimizers[name]) for name in copies}
    python = {"python": runners.pop("python"), "bare": runners["bare"]}
    race = Race(runners, workload.make_input, rounds, warm_up=1)
    full = race.ratio("ours", "bare")

    def mean_with(cheap: str) -> float:
        return (full + (EVERY - 1) * race.ratio(cheap, "bare")) / EVERY

    heading(f"AdamW step, every leaf's output and gradient, time over bare: {workload.name}")
    row("hx.watch", full, at_most=1.08)
    row(f"histogram_every={EVERY}, the mean of {EVERY} steps", mean_with("unbinned"), at_most=1.05)
    row(f"every={EVERY}, the mean of {EVERY} steps", mean_with("skipped"), at_most=1.01)
    slow = Race(python, workload.make_input, rounds=1, warm_up=0)
    row("Python mean + norm + histc hooks", slow.ratio("python", "bare"))


def with_full_history(sites: int) -> hx.Monitor:
    model, x = nn.Sequential(*(nn.Identity() for _ in range(sites))), torch.randn(64)
    mon = hx.watch(model, at="output", history=100)
    for _ in range(100):
        model(x)
        mon.step()
    return mon


def steps_and_reports() -> None:
    few, many = with_full_history(100), with_full_history(1000)
    race = Race({"few": lambda _: few.report(), "many": lambda _: many.report()}, int, rounds=11)
    heading("Steps and reports")
    row("report() of 1,000 sites", race.seconds("many") * 1e3, "ms")
    row("time over that for 100 sites", race.ratio("many", "few"), at_most=12)

    times, x = [], torch.randn(64)
    for _ in range(50):
        for site in range(1000):
            many.tap(f"tap {site}", x)
        start = time.perf_counter()
        many.step()
        times.append(time.perf_counter() - start)
    row("step() after 1,000 sites have run", statistics.median(times) * 1e6, "us")


def memory() -> None:
    layer, x = nn.Linear(64, 64), torch.randn(64)
    mon, readings = hx.watch(layer), []
    for steps in (1000, 20_000):
        for _ in range(steps):
            layer(x).sum().backward()
            mon.step()
        readings.append(anonymous_bytes())
    heading("Memory")
    row("growth over 20,000 steps, from a full history", (readings[1] - readings[0]) / 1024, "KiB")


if __name__ == "__main__":
    memory()
    steps_and_reports()
    keep_freed_memory()
    training_step(models.resnet18(), rounds=41)
    training_step(models.distilgpt2(), rounds=15)
