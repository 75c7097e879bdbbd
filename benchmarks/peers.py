"""The other tools that a user might pick. Those that are not installed are left out."""

import copy
import functools
import importlib
import importlib.util
import os
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import pyhookext as hx
from benchmarks import models
from benchmarks.baselines import mean_norm_histc, same_figures, same_moments
from benchmarks.statistics import read_stats
from benchmarks.timing import Race, heading, row


def optional(name: str) -> Any:
    if importlib.util.find_spec(name):
        return importlib.import_module(name)
    print(f"  {name} is not installed; see requirements/peers.txt")
    return None


def one_tensor(power: int) -> None:
    heading(f"Speed-up of hx.stats over peers, 2^{power} float32")
    pairs: dict[str, tuple[Callable[[Tensor], object], Any]] = {
        "the same figures under torch.compile": (torch.compile(same_figures, dynamic=False), True),
        "the same, no histogram": (torch.compile(same_moments, dynamic=False), False),
    }
    if fast := optional("fast_histogram"):
        pairs["fast-histogram (100 bins, one thread, no other figure)"] = (
            lambda x: fast.histogram1d(x.numpy(), 100, (-4, 4)),
            hx.Bins(100, -4, 4),
        )
    for label, (peer, histogram) in pairs.items():
        runners: dict[str, Callable[[Tensor], object]]
        runners = {"peer": peer, "ours": functools.partial(read_stats, histogram=histogram)}
        row(label, Race(runners, lambda: torch.randn(2**power), rounds=11).ratio("peer", "ours"))


def torchlens(workload: models.Workload) -> None:
    heading(f"torchlens, forward pass, time over bare: {workload.name}")
    lens = optional("torchlens")
    if not lens:
        return
    traced = workload.copy()

    @torch.no_grad()
    def summarise(x: Tensor) -> None:
        for layer in lens.trace(traced, x):
            if layer.out is not None and layer.out.is_floating_point():
                mean_norm_histc(layer.out)

    runners: dict[str, Callable[[Tensor], object]] = {
        "bare": models.forward(workload.copy()),
        "trace": torch.no_grad()(lambda x: lens.trace(traced, x)),
        "summarise": summarise,
    }
    race = Race(runners, workload.make_input, rounds=5, warm_up=1)
    row("trace, which keeps every op's output", race.ratio("trace", "bare"))
    row("trace, then mean + norm + histc of each", race.ratio("summarise", "bare"))


def wandb_watch(workload: models.Workload) -> None:
    heading(f"wandb.watch offline, training step, time over bare: {workload.name}")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    wandb = optional("wandb")
    if not wandb:
        return
    # Not shared, because it hooks the parameters themselves.
    copies = {name: copy.deepcopy(workload.model) for name in ("bare", "wandb", "ours")}
    optimizers = {name: torch.optim.SGD(each.parameters(), 1e-4) for name, each in copies.items()}
    runners = {name: models.training_step(copies[name], optimizers[name]) for name in copies}
    with tempfile.TemporaryDirectory() as folder, wandb.init(dir=folder) as run:
        run.watch(copies["wandb"], log="all", log_freq=1)
        hx.watch(copies["ours"], at=("param", "param_grad"), optimizer=optimizers["ours"], to=run)
        race = Race(runners, workload.make_input, rounds=11)
    row("wandb.watch: parameters and their gradients, every step", race.ratio("wandb", "bare"))
    row("hx.watch of the same, sent to the same run", race.ratio("ours", "bare"))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    one_tensor(20)
    one_tensor(24)
    wandb_watch(models.resnet18())
    wandb_watch(models.distilgpt2())
    # Last, because it wraps torch's functions for the rest of the process.
    torchlens(models.resnet18())
    torchlens(models.distilgpt2())
