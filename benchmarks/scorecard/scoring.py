"""What a run is expected to give, and whether it did."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import pyhookext as hx

Watch = Callable[..., hx.Monitor]


@dataclass(frozen=True)
class Expected:
    """A finding, or with a `phase` an incident. What is None is left open."""

    kind: str
    # A regular expression.
    name: str | None = None
    # The earliest and the latest step that it may name.
    steps: tuple[int, int] | None = None
    at: str | None = None
    phase: str | None = None
    op: str | None = None
    samples: tuple[int, ...] | None = None

    def is_met_by(self, found: Any) -> bool:
        return (
            found.kind == self.kind
            and (self.name is None or bool(re.fullmatch(self.name, found.name or "")))
            and (self.steps is None or found.step in range(self.steps[0], self.steps[1] + 1))
            and (self.at is None or found.at == self.at)
            and (self.phase is None or found.phase == self.phase)
            and (self.op is None or self.op in (found.op or ""))
            and (self.samples is None or tuple(found.samples) == self.samples)
        )


@dataclass(frozen=True)
class Case:
    name: str
    # Trains a model, which it first hands to `watch(model, optimizer, **options)`.
    train: Callable[[Watch], object]
    # None for a sound run.
    expected: Expected | None = None

    def run(self, seed: int, **options: Any) -> hx.Report:
        monitors = []
        if self.expected and self.expected.phase:
            options["explain"] = True

        def watch(model: nn.Module, optimizer: Any, **own: Any) -> hx.Monitor:
            monitors.append(hx.watch(model, optimizer=optimizer, **own, **options))
            return monitors[0]

        torch.manual_seed(seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", hx.Notice)
            self.train(watch)
        monitors[0].close()
        return monitors[0].report()

    def mistake(self, report: hx.Report) -> str | None:
        """A fault must get the first incident, or the only warning. A sound run gets neither."""
        alarms: list[Any] = [each for each in report.findings if each.severity != "note"]
        if (expected := self.expected) is None:
            return " | ".join(map(str, alarms)) or None
        if expected.phase:
            alarms = list(report.incidents[:1])
        else:
            # A run may well end in NaN, which is then an error beside the warning of its cause.
            alarms = [each for each in alarms if each.severity == "warning"]
        if len(alarms) == 1 and expected.is_met_by(alarms[0]):
            return None
        return " | ".join(map(str, alarms)) or "nothing was found"
