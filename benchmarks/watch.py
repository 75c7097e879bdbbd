"""What `hx.watch` adds to a hook call and to a forward pass."""

import functools

import torch
from torch import Tensor, nn

import pyhookext as hx
from benchmarks import models
from benchmarks.baselines import hook_leaves, mean_norm_histc
from benchmarks.timing import Race, anonymous_bytes, heading, row

CALLS = 500


def per_hook() -> None:
    def call_on_each(layer: nn.Module, inputs: list[Tensor]) -> None:
        for x in inputs:
            layer(x)

    layers = {name: nn.Identity() for name in ("bare", "ours", "python")}
    hx.watch(layers["ours"], at="output")
    hook_leaves(layers["python"], mean_norm_histc)
    runners = {name: functools.partial(call_on_each, layer) for name, layer in layers.items()}
    race = Race(runners, lambda: list(torch.randn(CALLS, 1024)), rounds=41)
    ours, python = (race.seconds(name) - race.seconds("bare") for name in ("ours", "python"))
    heading("One hook call on 1,024 elements")
    row("hx.watch", ours / CALLS * 1e6, "us")
    row("time over a Python mean + norm + histc hook", ours / python, at_most=1 / 3)


def forward_pass(workload: models.Workload, target: float) -> None:
    copies = {name: workload.copy() for name in ("bare", "ours", "python")}
    hx.watch(copies["ours"], at="output")
    hook_leaves(copies["python"], mean_norm_histc)
    runners = {name: models.forward(model) for name, model in copies.items()}
    race = Race(runners, workload.make_input, rounds=41)
    heading(f"Forward pass, every leaf's output, time over bare: {workload.name}")
    row("hx.watch", race.ratio("ours", "bare"), at_most=target)
    row("Python mean + norm + histc hooks", race.ratio("python", "bare"))


def memory() -> None:
    sites = 2000
    model, x = nn.Sequential(*(nn.Identity() for _ in range(sites))), torch.randn(64)
    hx.stats(x)
    before = anonymous_bytes()
    hx.watch(model, at="output")
    model(x)
    heading("Memory")
    row("per site, hooks included", (anonymous_bytes() - before) / sites / 1024, "KiB", at_most=80)


if __name__ == "__main__":
    memory()
    per_hook()
    for workload, target in ((models.resnet18(), 1.10), (models.distilgpt2(), 1.05)):
        forward_pass(workload, target)
