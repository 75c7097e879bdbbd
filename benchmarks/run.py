"""What `pyhookext run` with its defaults adds to a training script, over plain Python.

This module is the script too. Each process takes a step when it is told to, in turns.
"""

import contextlib
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks import models
from benchmarks.timing import Race, heading, keep_freed_memory, row

# Two recorded steps, and most of those that the audit of the optimizer samples.
STEPS = 100
WORKLOADS = {"ResNet-18": models.resnet18, "distilgpt2": models.distilgpt2}


def script(name: str) -> None:
    keep_freed_memory()
    workload = WORKLOADS[name]()
    step = models.training_step(workload.model, torch.optim.SGD(workload.model.parameters(), 1e-4))
    for _ in sys.stdin:
        step(workload.make_input())
        print(time.process_time(), flush=True)


class Script:
    def __init__(self, name: str, *launcher: str) -> None:
        command = [sys.executable, *launcher, "-m", "benchmarks.run", name]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
        )
        self.seconds: list[float] = []
        # Of all threads since the start, so the log's writer counts though it works out of turn.
        self.processor_seconds: list[float] = []
        self.step(None)

    def step(self, _: object) -> None:
        assert self._process.stdin
        assert self._process.stdout
        start = time.perf_counter()
        self._process.stdin.write(b"\n")
        self.processor_seconds.append(float(self._process.stdout.readline()))
        self.seconds.append(time.perf_counter() - start)

    def end(self) -> tuple[float, bytes]:
        start = time.perf_counter()
        _, said = self._process.communicate()
        return time.perf_counter() - start, said


def compare(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as ending:
        launchers = {"plain": (), "again": (), "ours": ("-m", "pyhookext", "run", "--out", folder)}
        scripts = {key: Script(name, *launcher) for key, launcher in launchers.items()}
        ending.callback(scripts["again"].end)
        race = Race({key: each.step for key, each in scripts.items()}, int, STEPS, warm_up=0)
        (plain_end, _), (our_end, said) = scripts["plain"].end(), scripts["ours"].end()
    if f"{STEPS + 1} steps".encode() not in said:
        sys.exit(f"The script was not watched:\n{said.decode()}")
    wall = {key: sum(each.seconds[1:]) for key, each in scripts.items()}
    used = {key: x.processor_seconds[-1] - x.processor_seconds[0] for key, x in scripts.items()}
    heading(f"pyhookext run with its defaults, over plain Python: {name}")
    row(f"{STEPS} steps in all", wall["ours"] / wall["plain"], at_most=1.02)
    row("the median step", race.ratio("ours", "plain"))
    row("processor time, with the log's writer", used["ours"] / used["plain"])
    row("the noise: plain Python over itself", wall["again"] / wall["plain"])
    row(
        "added up to the first step's end",
        scripts["ours"].seconds[0] - scripts["plain"].seconds[0],
        "s",
    )
    row("added at the end, for the findings and the page", our_end - plain_end, "s")


if __name__ == "__main__":
    if sys.argv[1:]:
        script(sys.argv[1])
    else:
        for each in WORKLOADS:
            compare(each)
