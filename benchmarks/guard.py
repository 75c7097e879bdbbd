"""What it costs to check every step, and to replay one. And how often a sound run trips."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import pyhookext as hx
from benchmarks import models
from benchmarks.timing import Race, heading, keep_freed_memory, row

EVERY = 50
GUARD: dict[str, Any] = {"explain": True, "on_nonfinite": "skip", "on_spike": "skip"}


def steps(workload: models.Workload, rounds: int) -> None:
    """The warm-up takes step 0, so the timed steps at `every=50` are those that it leaves out."""
    options = {"recorded": GUARD, "between": {**GUARD, "every": EVERY}}
    runners = {}
    state: Any = None
    for name in ("bare", *options):
        model = workload.copy()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        # As with the weights, all read the same memory.
        optimizer.state = state = optimizer.state if state is None else state
        if name in options:
            hx.watch(model, optimizer=optimizer, **options[name])
        runners[name] = models.training_step(model, optimizer)
    race = Race(runners, workload.make_input, rounds, warm_up=1)
    mean = (race.ratio("recorded", "bare") + (EVERY - 1) * race.ratio("between", "bare")) / EVERY
    row(f"{workload.name}: the mean of {EVERY} steps", mean, at_most=1.02)


def replay(workload: models.Workload) -> None:
    """The fault is in the last op of the backward pass, so the whole step is traced."""
    bare, faulty = workload.copy(), workload.copy()
    first = next(each for each in faulty.modules() if isinstance(each, nn.Conv2d | nn.Embedding))
    first.register_forward_hook(lambda _, __, output: output + (0 * output).sqrt())
    optimizer = torch.optim.AdamW(faulty.parameters(), 1e-5)
    mon = hx.watch(faulty, optimizer=optimizer, every=EVERY, **GUARD)
    runners = {
        "bare": models.training_step(bare, torch.optim.AdamW(bare.parameters(), 1e-5)),
        "tripped": models.training_step(faulty, optimizer),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hx.Notice)
        race = Race(runners, workload.make_input, rounds=3, warm_up=1)
    assert {each.op for each in mon.incidents} == {"sqrt_backward"}
    row(f"{workload.name}: a step with its replay", race.ratio("tripped", "bare"), at_most=10)


def trips(size: int, loss_of: Callable[[Tensor, Tensor], Tensor]) -> int:
    torch.manual_seed(0)
    model, teacher = (
        nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)),
        torch.randn(16, 4),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with hx.watch(model, optimizer=optimizer, every=EVERY, explain=True) as mon:
        for _ in range(10_000):
            x = torch.randn(size, 16)
            optimizer.zero_grad()
            loss_of(model(x), x @ teacher / 4).backward()
            optimizer.step()
    return len(mon.incidents)


def regression(output: Tensor, truth: Tensor) -> Tensor:
    return nn.functional.mse_loss(output, truth + torch.randn_like(truth))


def classification(output: Tensor, truth: Tensor) -> Tensor:
    wrong = torch.randint(4, (len(truth),))
    labels = truth.argmax(1).where(torch.rand(len(truth)) > 0.05, wrong)
    return nn.functional.cross_entropy(output, labels)


if __name__ == "__main__":
    keep_freed_memory()
    heading(f"AdamW step with the guard, explain=True and every={EVERY}, time over bare")
    for make, rounds in ((models.resnet18, 41), (models.distilgpt2, 21)):
        steps(workload := make(), rounds)
        replay(workload)
    heading("Incidents in 10,000 steps of a small model on noisy data")
    for loss_of in (regression, classification):
        for size in (2, 32):
            row(f"{loss_of.__name__}, batches of {size}", trips(size, loss_of), "", at_most=0)
