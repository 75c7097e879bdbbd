"""What a monitor that stays on adds to training."""

import statistics
import time

import torch
from torch import nn

import pyhookext as hx
from benchmarks import models
from benchmarks.baselines import hook_leaves, mean_norm_histc
from benchmarks.timing import Race, anonymous_bytes, heading, row

EVERY = 50


def training_step(workload: models.Workload) -> None:
    copies = {name: workload.copy() for name in ("bare", "ours", "sampled", "python")}
    optimizers = {name: torch.optim.SGD(each.parameters(), 1e-4) for name, each in copies.items()}
    hx.watch(copies["ours"], optimizer=optimizers["ours"])
    # The warm-up takes step 0, so every timed step of this one is a skipped step.
    hx.watch(copies["sampled"], optimizer=optimizers["sampled"], every=EVERY)
    hook_leaves(copies["python"], mean_norm_histc, gradients=True)
    runners = {name: models.training_step(copies[name], optimizers[name]) for name in copies}
    race = Race(runners, workload.make_input, rounds=EVERY - 3)
    recorded, skipped = race.ratio("ours", "bare"), race.ratio("sampled", "bare")
    heading(f"Training step, every leaf's output and gradient, time over bare: {workload.name}")
    row("hx.watch", recorded, at_most=1.08)
    mean = (recorded + (EVERY - 1) * skipped) / EVERY
    row(f"hx.watch, every={EVERY}: one recorded and {EVERY - 1} skipped steps", mean, at_most=1.01)
    row("Python mean + norm + histc hooks", race.ratio("python", "bare"))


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
    for steps in (1000, 100_000):
        for _ in range(steps):
            layer(x).sum().backward()
            mon.step()
        readings.append(anonymous_bytes())
    heading("Memory")
    row("growth over 100,000 steps, from a full history", (readings[1] - readings[0]) / 1024, "KiB")


if __name__ == "__main__":
    memory()
    steps_and_reports()
    training_step(models.resnet18())
    training_step(models.distilgpt2())
