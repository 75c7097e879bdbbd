"""What `log=` costs in time, disk and memory, and how `pyhookext show` copes with a long run."""

import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from torch import nn

import pyhookext as hx
from benchmarks import models
from benchmarks.timing import anonymous_bytes, heading, keep_freed_memory, row
from pyhookext.log import open_logs
from pyhookext.log.folder import Writer
from pyhookext.log.segment import SegmentFile, Span, write_segment
from pyhookext.record import codec

SITES = 600
TURNS, TURN_SECONDS = 10, 8


def deep_mlp(layers: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    pairs = ((nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(layers // 2))
    model = nn.Sequential(*(layer for pair in pairs for layer in pair))
    return model, torch.optim.SGD(model.parameters(), lr=1e-6)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 16))[:, 0].square().mean().backward()
        optimizer.step()


def step_time(workload: models.Workload, folder: Path) -> None:
    """Each turn spans several writes, and ends once the log has written all of its steps.

    Single steps in turns would charge the log's thread to whichever runner came next.
    """
    steps, monitors = {}, {}
    for log in (None, folder):
        model = workload.copy()
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        monitors[log] = hx.watch(model, optimizer=optimizer, log=log)
        steps[log] = models.training_step(model, optimizer)

    def turn(log: Path | None, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            steps[log](workload.make_input())
        if log:
            open_logs.flush(log)
        return time.perf_counter() - start

    turn(folder, 3), turn(None, 3)
    count = max(round(TURN_SECONDS / turn(None, 3) * 3), 1)
    times: dict[Path | None, list[float]] = {log: [] for log in steps}
    before = cpu_seconds_of("pyhookext log")
    for number in range(TURNS):
        for log in list(times)[:: 1 if number % 2 else -1]:
            times[log].append(turn(log, count))
    share = (cpu_seconds_of("pyhookext log") - before) / sum(times[folder])
    monitors[folder].close()
    heading(f"A step with log=, over one without: {workload.name}")
    ratios = [a / b for a, b in zip(times[folder], times[None], strict=True)]
    row(f"median of {TURNS} turns", statistics.median(ratios), at_most=1.01)
    row("the spread of those turns", max(ratios) - min(ratios))
    row("CPU time of the log's thread, as a share of the steps' time", 100 * share, "%")
    disk(folder)


def tiny_gpt2() -> models.Workload:
    """The worst case: many sites, and next to no work for each."""
    config = transformers.GPT2Config(
        vocab_size=256,
        n_embd=32,
        n_layer=6,
        n_head=2,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = transformers.GPT2LMHeadModel(config)
    return models.Workload("GPT-2 of width 32, 2x32", model, lambda: torch.randint(256, (2, 32)))


def cpu_seconds_of(name: str) -> float:
    threads = (each.ident for each in threading.enumerate() if each.name == name)
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in threads if each)


def disk(folder: Path) -> None:
    total = rows = histograms = 0
    for path in folder.glob("*.safetensors"):
        record = SegmentFile(path, in_memory=True).whole()
        total, rows = total + path.stat().st_size, rows + len(record.history.keys)
        histograms += sum(
            x.nbytes for key, x in codec.encode(record).items() if "histograms" in key
        )
    row("disk per site and recorded step", (total - histograms) / rows, "B", at_most=100)
    row("and for the histograms", histograms / rows, "B")


def memory(folder: Path) -> None:
    model, optimizer = deep_mlp(8)
    readings = []
    with hx.watch(model, optimizer=optimizer, log=folder):
        for _ in range(100):
            train(model, optimizer, 1000)
            readings.append(anonymous_bytes() / 2**20)
    heading("Memory while logging 100,000 steps")
    row("peak in steps 10,000 to 50,000", early := max(readings[10:50]), "MiB")
    row("peak in the later steps, over that", max(readings[50:]) / early, at_most=1.05)
    disk(folder)


def long_log(real: Path, folder: Path, steps: int) -> None:
    """Repeats the fullest segment of a real run, since 100,000 of its steps would take hours."""
    file = SegmentFile(max(real.glob("*.safetensors"), key=os.path.getsize), in_memory=True)
    record, length = file.whole(), file.span.last - file.span.first + 1
    folder.mkdir()
    writer, firsts = Writer(1, 0, 1), range(0, steps, length)
    for number, first in enumerate(firsts):
        end = min(first + length, steps)
        history = replace(record.history, keys=record.history.keys - file.span.first + first)
        history, run = history.among(range(end)), record.run._replace(steps=end)
        moved = replace(record, history=history, run=run, events=())
        write_segment(
            folder / writer.segment(number), folder / "partial", moved, Span(0, first, end - 1)
        )
    (folder / f"{writer}-{len(firsts):06}.closed").touch()


def show(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak bytes of the whole command."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "pyhookext", "show", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("pyhookext show has failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def long_run(folder: Path) -> None:
    model, optimizer = deep_mlp(SITES // 2)
    # Windows grow with a run, and have their full length by the end of this one.
    with hx.watch(model, optimizer=optimizer, log=folder / "real"):
        train(model, optimizer, 2000)
    for steps in (10_000, 100_000):
        long_log(folder / "real", folder / str(steps), steps)
    long, page = folder / "100000", folder / "page.html"
    (short, _), (seconds, peak) = show(folder / "10000"), show(long)
    heading(f"pyhookext show, {SITES} sites by 100,000 steps")
    row("time", seconds, "s")
    row("over that for 10,000 steps", seconds / short, at_most=12)
    row("peak memory", peak / 1e9, "GB", at_most=1)
    for label, runs in (("--html", [long]), ("two equal runs and --html", [long, long])):
        seconds, peak = show(*runs, "--html", page)
        row(f"{label}: time", seconds, "s")
        row(f"{label}: peak memory", peak / 1e9, "GB", at_most=1)
        row(f"{label}: the page", page.stat().st_size / 1e6, "MB", at_most=10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        memory(scratch / "memory")
        # A child's peak memory is at least its parent's, so the large models come last.
        long_run(scratch)
        keep_freed_memory()
        step_time(models.resnet18(), scratch / "resnet")
        step_time(models.distilgpt2(), scratch / "gpt2")
        step_time(tiny_gpt2(), scratch / "tiny")
