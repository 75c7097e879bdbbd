"""What a trainer's optimizers tell about its steps and its loss scale."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer


def _innermost(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers are `Optimizer`s, and step the one inside once.

    DeepSpeed's are not, and step theirs once per parameter group, or not at all.
    """
    while isinstance(optimizer, Optimizer) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def stepping_optimizer(optimizers: Sequence[Any]) -> Optimizer | None:
    """The optimizer whose step is the trainer's step, if there is one."""
    optimizer = _innermost(optimizers[0]) if len(optimizers) == 1 else None
    return optimizer if isinstance(optimizer, Optimizer) else None


class DeepSpeedScale:
    """Keeps a `GradScaler` at the loss scale of DeepSpeed, whose optimizer holds a number."""

    def __init__(self, optimizers: Sequence[Any], device: torch.device) -> None:
        optimizer = _innermost(optimizers[0]) if optimizers else None
        self._followed: Any = None
        self.scaler: torch.amp.GradScaler | None = getattr(
            optimizer, "torch_autocast_gradscaler", None
        )
        scale = getattr(optimizer, "loss_scale", None)
        dynamic = getattr(optimizer, "dynamic_loss_scale", False)
        if self.scaler is None and scale is not None and (scale != 1 or dynamic):
            self._followed, self.scaler = optimizer, torch.amp.GradScaler(device.type)
            # A scaler makes its scale at first use, on the device of that loss.
            self.scaler.scale(torch.zeros((), device=device))

    def update(self) -> None:
        if self.scaler is not None and self._followed is not None:
            self.scaler.update(float(self._followed.loss_scale))
