"""Collecting a middle layer of distilgpt2, and the memory for collecting and reading."""

import contextlib
import functools
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import pyhookext as hx
from benchmarks import models
from benchmarks.peers import optional
from benchmarks.timing import Race, heading, row

LAYER = "transformer.h.3"
Batches = list[Tensor]


def in_new_folder(write: Callable[[Batches, Path], object]) -> Callable[[Batches], None]:
    def run(batches: Batches) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write(batches, Path(folder))

    return run


def bare(workload: models.Workload) -> Callable[[Batches], None]:
    """A model that ends with the layer."""
    model: Any = workload.copy().transformer
    model.h, model.ln_f = model.h[:4], nn.Identity()

    @torch.no_grad()
    def run(batches: Batches) -> None:
        for batch in batches:
            model(batch)

    return run


class _Done(Exception):
    pass


def plain_hook(workload: models.Workload, *, stopping: bool) -> Callable[[Batches], None]:
    model, kept = workload.copy(), list[Tensor]()

    def keep(_: nn.Module, __: object, output: Tensor) -> None:
        kept.append(output)
        if stopping:
            raise _Done

    model.get_submodule(LAYER).register_forward_hook(keep)

    @torch.no_grad()
    def write(batches: Batches, folder: Path) -> None:
        for number, batch in enumerate(batches):
            with contextlib.suppress(_Done):
                model(batch)
            torch.save(kept.pop(), folder / f"{number}.pt")

    return in_new_folder(write)


def collecting(workload: models.Workload, count: int = 100) -> None:
    heading(f"Collecting {LAYER}, time over bare passes up to it: {count} x {workload.name}")
    model = workload.copy()
    runners = {
        "bare": bare(workload),
        "collect": in_new_folder(
            lambda batches, to: hx.collect(model, batches, LAYER, to, stop_early=True)
        ),
        "hook": plain_hook(workload, stopping=True),
    }
    start = Race(runners, lambda: [workload.make_input()], rounds=3, warm_up=1)
    race = Race(runners, lambda: [workload.make_input() for _ in range(count)], 3, warm_up=0)
    row("hx.collect, from the call to the last fsync", race.ratio("collect", "bare"), at_most=1.05)
    row(
        "one batch alone: the weights' digest, a whole pass and a trial",
        start.ratio("collect", "bare"),
    )
    row("plain hook that raises, and torch.save", race.ratio("hook", "bare"))


def other_ways(workload: models.Workload) -> None:
    heading("The same in other ways, 2 batches")
    runners = {
        "bare": bare(workload),
        "plain hook in whole passes, and torch.save": plain_hook(workload, stopping=False),
    }
    if lens := optional("torchlens"):
        traced, after = workload.copy(), lens.in_module("transformer.h.4")

        @torch.no_grad()
        def write(batches: Batches, folder: Path) -> None:
            for number, batch in enumerate(batches):
                trace = lens.trace(traced, batch, save=lens.module(LAYER), halt=after)
                torch.save(trace[LAYER].out, folder / f"{number}.pt")

        runners["torchlens with halt=, and torch.save"] = in_new_folder(write)
    for name in list(runners)[1:]:
        # One after the other, because torchlens wraps torch's functions for good.
        pair = {each: runners[each] for each in ("bare", name)}
        race = Race(pair, lambda: [workload.make_input() for _ in range(2)], rounds=5, warm_up=1)
        row(name, race.ratio(name, "bare"))


def one_layer_of_many(count: int = 48) -> None:
    heading(
        f"Opening and reading 32 MiB of one layer: from a store of {count}, over a store of one"
    )
    model, x = nn.Sequential(*(nn.Identity() for _ in range(count))), torch.randn(32768, 256)
    with tempfile.TemporaryDirectory() as many, tempfile.TemporaryDirectory() as one:
        hx.collect(model, x.split(256), "*", many)
        hx.collect(model, x.split(256), "0", one, stop_early=False)
        for label, shuffle in (("in order", False), ("shuffled", True)):

            def read(folder: str, _: object, shuffle: bool = shuffle) -> None:
                for _batch in hx.open_store(folder).batches("0", 4096, shuffle=shuffle):
                    pass

            runners = {folder: functools.partial(read, folder) for folder in (many, one)}
            row(label, Race(runners, lambda: None, rounds=9, warm_up=1).ratio(many, one))


def collect_noise(folder: str, mebibytes: int) -> None:
    x = torch.randn(4, 256, 1024)
    hx.collect(
        nn.ReLU(), (x for _ in range(mebibytes // 4)), "", folder, mask=lambda x: x[..., 0] < 9
    )


def read_shuffled(folder: str, _: int) -> None:
    for _batch in hx.open_store(folder).batches("", 4096, shuffle=True):
        pass


def measured(work: Callable[[str, int], None], folder: str, mebibytes: int) -> tuple[float, float]:
    """The seconds, and the process's peak of resident MiB with its mapped files. Linux only."""
    start = time.perf_counter()
    work(folder, mebibytes)
    status = Path("/proc/self/status").read_text()
    return time.perf_counter() - start, int(status.partition("VmHWM:")[2].split()[0]) / 1024


def memory(small: int = 400) -> None:
    heading(f"Peak memory of a process, for {small:,} and {10 * small:,} MiB of activations")
    results = {}
    for size in (small, 10 * small):
        with tempfile.TemporaryDirectory() as folder:
            for work in (collect_noise, read_shuffled):
                with multiprocessing.get_context("spawn").Pool(1) as fresh:
                    results[work, size] = fresh.apply(measured, (work, folder, size))
    for label, work in (("collecting", collect_noise), ("shuffled batches", read_shuffled)):
        (_, low), (seconds, high) = results[work, small], results[work, 10 * small]
        row(f"{label}, the smaller", low, "MiB")
        row(f"{label}, the larger over the smaller", high / low, at_most=1.1)
        row(f"{label}, speed", 10 * small / seconds, "MiB/s")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "TorchLens")
    memory()
    one_layer_of_many()
    distilgpt2 = models.distilgpt2()
    collecting(distilgpt2)
    other_ways(distilgpt2)
