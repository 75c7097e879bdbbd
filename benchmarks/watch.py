"""What `hx.watch` adds to a hook call and to a forward pass."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import pyhookext as hx
from benchmarks import models
from benchmarks.baselines import hook_leaves, mean_norm_histc
from benchmarks.timing import Race, anonymous_bytes, heading, keep_freed_memory, row
from pyhookext.kernels import moments
from pyhookext.kernels.accumulate import accumulate_many
from pyhookext.kernels.state import zero_words

CALLS = 500


def per_hook() -> None:
    def call_on_each(layer: nn.Module, inputs: list[Tensor]) -> None:
        for x in inputs:
            layer(x)

    layers = {name: nn.Identity() for name in ("bare", "python", "inner", "whole")}
    hx.watch(_model := nn.Sequential(layers["inner"]), at="output")
    hx.watch(layers["whole"], at="output")
    hook_leaves(layers["python"], mean_norm_histc)
    runners = {name: functools.partial(call_on_each, layer) for name, layer in layers.items()}
    race = Race(runners, lambda: list(torch.randn(CALLS, 1024)), rounds=41)
    added = {name: race.seconds(name) - race.seconds("bare") for name in layers}
    for name, title in (
        ("inner", "One hook call on 1,024 elements"),
        ("whole", "The same where the layer is the model, whose input and output are read too"),
    ):
        heading(title)
        row("hx.watch", added[name] / CALLS * 1e6, "us")
        ratio = added[name] / added["python"]
        row("time over a Python mean + norm + histc hook", ratio, at_most=1 / 3)


def among_many_sites() -> None:
    """Each site's state has left the nearest caches by the time that its turn comes again."""
    names = ("bare", "empty", "ours")
    copies = {name: nn.Sequential(*(nn.Identity() for _ in range(CALLS))) for name in names}
    hx.watch(copies["ours"], at="output")
    for layer in copies["empty"]:
        layer.register_forward_hook(lambda module, args, output: None)
    race = Race(copies, lambda: torch.randn(64), rounds=301)
    ours, empty = (race.seconds(name) - race.seconds("bare") for name in ("ours", "empty"))
    heading(f"One hook call on 64 elements, among {CALLS} sites")
    row("hx.watch", ours / CALLS * 1e6, "us")
    row("the layer's call, over that with an empty hook", race.ratio("ours", "empty"), at_most=4)
    row("the time added, over what an empty hook adds", ours / empty, at_most=4)


def many_gradients() -> None:
    sizes = itertools.islice(itertools.cycle((10, 64, 256, 768, 1024, 4096)), 1000)
    model = nn.ParameterList(torch.empty(size) for size in sizes)
    monitor = hx.watch(model, at="param_grad", histogram=False)
    table, rows = zero_words(torch.device("cpu"), len(model), moments.WORDS), range(len(model))

    def make_gradients() -> list[Tensor]:
        gradients = [torch.randn_like(each) for each in model]
        for parameter, gradient in zip(model, gradients, strict=True):
            parameter.grad = gradient
        return gradients

    runners: dict[str, Callable[[list[Tensor]], object]] = {
        "op": lambda gradients: accumulate_many(gradients, table, rows),
        "step": lambda _: monitor.step(),
        "torch": torch._foreach_norm,
    }
    race = Race(runners, make_gradients, rounds=41)
    heading("1,000 gradients of 10 to 4,096 elements, no histogram, time over torch._foreach_norm")
    row("their statistics", race.ratio("op", "torch"), at_most=1)
    row("a monitor's whole step()", race.ratio("step", "torch"), at_most=1)


def forward_pass(workload: models.Workload, target: float) -> None:
    copies = {name: workload.copy() for name in ("bare", "ours", "python")}
    hx.watch(copies["ours"], at="output")
    hook_leaves(copies["python"], mean_norm_histc)
    runners = {name: models.forward(model) for name, model in copies.items()}
    python = {"python": runners.pop("python"), "bare": runners["bare"]}
    race, slow = Race(runners, workload.make_input, 61), Race(python, workload.make_input, 5, 1)
    heading(f"Forward pass, every leaf's output, time over bare: {workload.name}")
    row("hx.watch", race.ratio("ours", "bare"), at_most=target)
    row("Python mean + norm + histc hooks", slow.ratio("python", "bare"))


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
    among_many_sites()
    many_gradients()
    keep_freed_memory()
    for workload, target in ((models.resnet18(), 1.10), (models.distilgpt2(), 1.05)):
        forward_pass(workload, target)
