"""What the callbacks share: a monitor's life in a training loop that somebody else runs."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pyhookext.errors import Error, InvalidTypeError
from pyhookext.hooks.selection import Layers
from pyhookext.monitor.ranks import rank_and_count
from pyhookext.monitor.stepper import checked_optimizer
from pyhookext.monitor.watch import Monitor, watch
from pyhookext.reports.saving import checked_path
from pyhookext.reports.sinks import warn_without_raising

_FROM_THE_TRAINER = ("model", "layers", "optimizer", "scaler")


class NotStartedError(Error, AttributeError):
    """A callback has no monitor yet."""


class CallbackBase:
    """A callback's base. Only passes between `_begin_batch` and `_end_batch` are recorded."""

    def __init__(
        self,
        layers: Layers = None,
        *,
        save_to: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        """Takes the arguments of `hx.watch`. `save_to` gets the report when training ends."""
        known = [x for x in inspect.signature(watch).parameters if x not in _FROM_THE_TRAINER]
        if unknown := [name for name in options if name not in known]:
            raise InvalidTypeError(
                f"Expected options among {', '.join(known)} and save_to, but found "
                f"{', '.join(unknown)}. The model, optimizer and scaler come from the trainer."
            )
        self._layers, self._options = layers, options
        self._save_to = None if save_to is None else checked_path(save_to)
        self._monitor: Monitor | None = None
        self._steps_by_hand = False

    @property
    def monitor(self) -> Monitor:
        """The monitor of the running or the latest training."""
        if self._monitor is None:
            raise NotStartedError(
                "Expected training to have started in this process, but it has not. Read the "
                "monitor later, or pass save_to= where the trainer spawns processes of its own."
            )
        return self._monitor

    def _start(
        self, model: nn.Module, optimizers: Sequence[Any], scaler: Any, to: Any, state: Any
    ) -> None:
        """Only the first rank sends, or every rank would write the same tags."""
        if self._monitor is not None:
            self._monitor.close()
        optimizer = _sole_plain_optimizer(optimizers)
        options = {**self._options, "to": to if rank_and_count()[0] == 0 else None}
        self._monitor = watch(model, self._layers, optimizer=optimizer, scaler=scaler, **options)
        self._steps_by_hand = optimizer is None
        if state is not None:
            try:
                self._monitor.load_state_dict(state)
            except BaseException:
                self._monitor.close()
                raise

    def _start_empty_at(self, step: int) -> None:
        self.monitor.load_state_dict({**self.monitor.state_dict(), "step": step})

    def _begin_batch(self) -> None:
        self.monitor.resume()

    def _end_batch(self, stepped: bool) -> None:
        """Validation would otherwise count into the next training step."""
        if stepped and self._steps_by_hand:
            self.monitor.step()
        self.monitor.pause()

    def _finish(self, all_ranks: bool) -> None:
        self.monitor.close()
        if self._save_to is None:
            return
        report = self.monitor.report(all_ranks)
        if rank_and_count()[0] == 0:
            try:
                report.save(self._save_to)
            except OSError as error:
                # The trainer may not have saved the model yet.
                warn_without_raising(
                    f"The report was not saved ({error}). callback.monitor.report() still has it."
                )


def _sole_plain_optimizer(optimizers: Sequence[Any]) -> torch.optim.Optimizer | None:
    """None for several, and for one such as DeepSpeed's, whose step is not torch's."""
    if len(optimizers) != 1:
        return None
    try:
        optimizer = checked_optimizer(optimizers[0])
    except InvalidTypeError:
        return None
    return None if hasattr(optimizer, "optimizer") else optimizer
