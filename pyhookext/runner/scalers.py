"""Tells the watched models of the script's GradScalers, whenever those are made."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from pyhookext.runner.messages import shielded
from pyhookext.runner.steps import Steps
from pyhookext.torch_internals.interception import after_method


class Scalers:
    def __init__(
        self, models: Callable[[], list[Steps]], on_failure: Callable[[Exception], None]
    ) -> None:
        self._models, self._on_failure = models, on_failure
        self._classes: set[type] = set()
        self._latest: Callable[[], Any] = lambda: None
        after_method(torch.amp.GradScaler, "__init__", shielded(self._made, on_failure))

    def _made(self, scaler: Any, *_: Any, **__: Any) -> None:
        if not scaler.is_enabled():
            return
        self._latest = weakref.ref(scaler)
        # FSDP's subclass has methods of its own.
        if (kind := type(scaler)) not in self._classes:
            self._classes.add(kind)
            scaled, traced, stepped = (
                shielded(each, self._on_failure)
                for each in (self._scaled, self._scaling_traced, self._stepped)
            )
            after_method(kind, "scale", scaled, traced)
            after_method(kind, "step", stepped)

    def _scaled(self, scaler: Any, *_: Any, **__: Any) -> None:
        for each in self._models() if scaler.is_enabled() else ():
            each.loss_scaled(scaler, in_graph=False)

    def _scaling_traced(self) -> None:
        """The compiler names no scaler and no loss. It traces a model's step before its first."""
        if (scaler := self._latest()) is not None:
            every = self._models()
            for each in [x for x in every if not x.has_stepped] or every:
                each.loss_scaled(scaler, in_graph=True)

    def _stepped(self, scaler: Any, optimizer: Any, *_: Any, **__: Any) -> None:
        for each in self._models():
            each.scaler_stepped(optimizer)
