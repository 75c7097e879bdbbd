"""`hx.capture` beside a hook that stores `output.detach().clone()`."""

import functools
import gc
from typing import Any

import torch
from torch import Tensor, nn

import pyhookext as hx
from benchmarks import models
from benchmarks.timing import Race, anonymous_bytes, heading, row

MIB = 2**20


def hook_with_clones(model: nn.Module) -> None:
    kept: dict[str, Tensor] = {}

    def keep(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        kept[name] = output.detach().clone()

    for name, module in model.named_modules():
        if not any(module.children()):
            module.register_forward_hook(functools.partial(keep, name))


def one_activation() -> None:
    layers = {name: nn.Identity() for name in ("ours", "bf16", "clone")}
    hx.capture(layers["ours"], "")
    hx.capture(layers["bf16"], "", dtype=torch.bfloat16)
    hook_with_clones(layers["clone"])
    race = Race(layers, lambda: torch.randn(16 * MIB))
    heading("Capturing 64 MiB, speed-up over a hook that clones")
    row("hx.capture", race.ratio("clone", "ours"), at_least=1.5)
    row("hx.capture, cast to bfloat16", race.ratio("clone", "bf16"))


def every_leaf(workload: models.Workload) -> None:
    copies = {name: workload.copy() for name in ("bare", "ours", "clone")}
    hx.capture(copies["ours"], None)
    hook_with_clones(copies["clone"])
    runners = {name: models.forward(model) for name, model in copies.items()}
    race = Race(runners, workload.make_input, rounds=41)
    heading(f"Forward pass, capturing every leaf: {workload.name}")
    row("time over hooks that clone", race.ratio("ours", "clone"), at_most=1)
    row("time over bare", race.ratio("ours", "bare"))


def memory() -> None:
    layer, x, last = nn.Identity(), torch.randn(MIB // 4), 64
    with hx.capture(layer, ""):
        layer(x)
    gc.disable()
    before, readings = anonymous_bytes(), []
    with hx.capture(layer, "", last=last) as acts:
        for passes in (last, 10_000):
            for _ in range(passes):
                layer(x)
            readings.append(anonymous_bytes() - before)
    del acts
    heading(f"Memory, keeping {last} passes of 1 MiB")
    row("over the bytes kept", readings[0] / (last * MIB), at_most=1.1)
    row("growth over 10,000 passes", (readings[1] - readings[0]) / 1024, "KiB")
    row("left once closed and dropped", (anonymous_bytes() - before) / 1024, "KiB")
    gc.enable()


if __name__ == "__main__":
    memory()
    one_activation()
    every_leaf(models.resnet18())
    every_leaf(models.distilgpt2())
