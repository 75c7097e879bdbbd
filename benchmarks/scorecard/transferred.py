"""The faults that stay finite, planted in each architecture of `tasks.py`."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from benchmarks.scorecard.planted import train
from benchmarks.scorecard.scoring import Case, Expected, Watch
from benchmarks.scorecard.tasks import TASKS, Task

_ONSET, _STEPS = 20, 40
_WITHOUT_DROPOUT = ("llama", "mixtral", "lora", "convnext")
_WITH_IMAGES = ("cnn", "resnet", "convnext", "vit")


def _run(
    task: Task,
    watch: Watch,
    before: Callable[[int], object] = lambda _: None,
    steps: int = _STEPS,
    zero_grad: bool = True,
    left_out: str | None = None,
) -> None:
    named = task.model.named_parameters()
    kept = [x for name, x in named if x.requires_grad and name.rpartition(".")[0] != left_out]
    optimizer = torch.optim.AdamW(kept, lr=task.lr)
    watch(task.model.train(), optimizer)
    train(optimizer, lambda step: (before(step), task.loss())[1], steps, zero_grad)


def _inner(task: Task) -> nn.Module:
    return task.model.get_submodule(task.inner)


def _weight(task: Task) -> torch.Tensor:
    return _inner(task).get_parameter("weight").data


def _with_rate(lr: float, dtype: torch.dtype, task: Task, watch: Watch) -> None:
    task.model.to(dtype)
    task.lr = lr
    _run(task, watch)


def _left_out(task: Task, watch: Watch) -> None:
    _run(task, watch, left_out=task.inner)


def _detached(onset: int, task: Task, watch: Watch) -> None:
    def before(step: int) -> None:
        if step == onset:
            _inner(task).register_forward_hook(lambda _, __, output: output.detach())

    _run(task, watch, before)


def _never_cleared(task: Task, watch: Watch) -> None:
    _run(task, watch, zero_grad=False)


def _in_eval_mode(task: Task, watch: Watch) -> None:
    _run(task, watch, lambda step: task.model.train(step < _ONSET))


def _growing(task: Task, watch: Watch) -> None:
    _run(task, watch, lambda _: _weight(task).mul_(1.08), steps=60)


def _glitch(task: Task, watch: Watch) -> None:
    factors = {_ONSET: 32, _ONSET + 1: 1 / 32}
    _run(task, watch, lambda step: _weight(task).mul_(factors.get(step, 1)))


def _bad_batch(task: Task, watch: Watch) -> None:
    factor = [1]

    def scale(_: nn.Module, args: Any, named: Any) -> tuple[Any, Any]:
        scaled = {key: x * factor[0] if key == "pixel_values" else x for key, x in named.items()}
        return tuple(x * factor[0] for x in args), scaled

    task.model.register_forward_pre_hook(scale, with_kwargs=True)
    _run(task, watch, lambda step: factor.insert(0, 8 if step == _ONSET else 1))


def _of(make: Callable[[], Task], plant: Callable[[Task, Watch], None], watch: Watch) -> None:
    plant(make(), watch)


def cases() -> Iterator[Case]:
    partial, start, onset = functools.partial, (0, 1), (_ONSET, _ONSET)
    for make in TASKS:
        inner = re.escape(make().inner)
        faults: dict[str, tuple[Callable[[Task, Watch], None], Expected]] = {
            "lr_too_high": (partial(_with_rate, 0.3, torch.float32), Expected("large_updates")),
            "lr_zero": (partial(_with_rate, 0, torch.float32), Expected("no_updates", None, start)),
            "bf16": (partial(_with_rate, 1e-5, torch.bfloat16), Expected("no_updates")),
            "left_out": (_left_out, Expected("not_in_optimizer", rf"{inner}\.weight", start)),
            "detached": (partial(_detached, 0), Expected("no_gradient", inner, start)),
            "detached_late": (partial(_detached, _ONSET), Expected("no_gradient", inner, onset)),
            "never_cleared": (_never_cleared, Expected("stale_gradients")),
            "growing": (_growing, Expected("growth", inner)),
            "glitch": (_glitch, Expected("spike", inner, onset)),
        }
        if make.__name__ not in _WITHOUT_DROPOUT:
            faults["eval_mode"] = _in_eval_mode, Expected("eval_mode", None, onset)
        if make.__name__ in _WITH_IMAGES:
            faults["bad_batch"] = _bad_batch, Expected("spike", "", onset, "input")
        for name, (plant, expected) in faults.items():
            yield Case(f"{name} in {make.__name__}", partial(_of, make, plant), expected)
