"""How often the findings are right, and what the audit of the optimizer costs."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

import pyhookext as hx
from benchmarks import models
from benchmarks.scorecard import loops, planted, sound, transferred
from benchmarks.scorecard.scoring import Case
from benchmarks.timing import heading, row

SEEDS = range(3)
# The audit samples often at first, so a run of this length is as costly as any.
STEPS = 100


def wrong(cases: Sequence[Case]) -> int:
    """How many cases are wrong with any of the seeds. It prints them."""
    count = 0
    for case in cases:
        mistakes = {seed: x for seed in SEEDS if (x := case.mistake(case.run(seed)))}
        if mistakes:
            count += 1
            print(f"    {case.name}, seeds {list(mistakes)}: {next(iter(mistakes.values()))[:110]}")
    return count


def scorecard() -> None:
    heading(f"Findings, counted as right only if they are with each of {len(SEEDS)} seeds")
    faults, others = planted.CASES, list(transferred.cases())
    right = len(faults) - wrong(faults)
    row(f"of {len(faults)} planted faults, the right kind and place", right, "", at_least=26)
    runs, more = [*sound.CASES, *sound.PRETRAINED], [*sound.LONGER, *loops.CASES]
    row(f"of {len(runs)} sound runs, with a warning or error", wrong(runs), "", at_most=0)
    row(f"of {len(others)} faults in other architectures, right", len(others) - wrong(others), "")
    row(f"of {len(more)} longer or unusual sound runs, with a warning or error", wrong(more), "")


def audit_cost(workload: models.Workload) -> None:
    """The difference of two steps would be noise, so the audit's calls are timed inside each."""
    optimizer = torch.optim.AdamW(workload.model.parameters(), 1e-5, fused=True)
    mon = hx.watch(workload.model, optimizer=optimizer, every=STEPS)
    step, audit, seconds = models.training_step(workload.model, optimizer), mon._stepper.audit, []

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            start = time.perf_counter()
            method(*args)
            seconds.append(time.perf_counter() - start)

        return call

    for name in ("before_update", "after_update"):
        setattr(audit, name, timed(getattr(audit, name)))
    start = time.perf_counter()
    for _ in range(STEPS):
        step(workload.make_input())
    bare = time.perf_counter() - start - sum(seconds)
    heading(f"The audit of the optimizer, over the first {STEPS} steps: {workload.name}")
    row("share of a step", 100 * sum(seconds) / bare, "%", at_most=0.5)
    by_step = sorted(map(sum, zip(seconds[::2], seconds[1::2], strict=True)))
    row("an ordinary step", by_step[STEPS // 2] * 1e6, "us")
    row("a sampled step, later one in 100", by_step[-STEPS // 20] * 1e6, "us")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    audit_cost(models.resnet18())
    audit_cost(models.distilgpt2())
    scorecard()
