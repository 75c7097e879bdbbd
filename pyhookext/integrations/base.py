"""What the callbacks share: a monitor's life in a training loop that somebody else runs."""

import inspect
import os
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pyhookext.errors import Error, InvalidTypeError, type_name, warn_without_raising
from pyhookext.hooks.selection import Layers
from pyhookext.integrations.optimizers import DeepSpeedScale, stepping_optimizer
from pyhookext.monitor.watch import Monitor, watch
from pyhookext.ranks import rank_and_count
from pyhookext.reports.report import Report
from pyhookext.reports.saving import checked_path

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
        self._rank = 0
        # Both are set while training runs.
        self._deepspeed_scale: DeepSpeedScale | None = None
        self._at_exit: Finalize[None] | None = None

    @property
    def monitor(self) -> Monitor:
        """The monitor of the running or the latest training."""
        if self._monitor is None:
            raise NotStartedError(
                "Expected training to have started in this process, but it has not. Read the "
                "monitor later, or pass log= or save_to= where the trainer spawns its processes."
            )
        return self._monitor

    def _start(
        self, model: nn.Module, optimizers: Sequence[Any], scaler: Any, to: Any, state: Any
    ) -> None:
        """Only the first rank sends, or every rank would write the same tags."""
        if self._monitor is not None:
            self._monitor.close()
        optimizer, self._rank = stepping_optimizer(optimizers), rank_and_count()[0]
        device = next(model.parameters(), torch.empty(0)).device
        self._deepspeed_scale = DeepSpeedScale(optimizers, device)
        scaler = scaler or self._deepspeed_scale.scaler
        options = {**self._options, "to": to if self._rank == 0 else None}
        self._monitor = watch(model, self._layers, optimizer=optimizer, scaler=scaler, **options)
        self._steps_by_hand = optimizer is None
        if state is not None:
            try:
                self._monitor.load_state_dict(state)
            except BaseException:
                self._monitor.close()
                raise
        # A process that a trainer has spawned gets no event when it fails, and skips `atexit`.
        self._at_exit = self._at_exit or Finalize(None, self._fail, exitpriority=0)

    def _start_empty_at(self, step: int) -> None:
        self.monitor.load_state_dict({**self.monitor.state_dict(), "step": step})

    def _begin_batch(self) -> None:
        if self._deepspeed_scale:
            self._deepspeed_scale.update()
        self.monitor.resume()

    def _end_batch(self, stepped: bool) -> None:
        """Validation would otherwise count into the next training step."""
        if stepped and self._steps_by_hand:
            self.monitor.step()
        self.monitor.pause()

    def _finish(self) -> None:
        """Training has ended well, on every rank."""
        self._close()
        if self._save_to is not None:
            report = self.monitor.report(all_ranks=True)
            if self._rank == 0:
                _save(lambda: report, self._save_to)

    def _fail(self) -> None:
        """The other ranks may be gone, so each that gets here saves its own figures."""
        if self._at_exit is None:
            return
        self._close()
        if (path := self._save_to) is not None:
            own = path.with_stem(f"{path.stem}.rank{self._rank}") if self._rank else path
            _save(self.monitor.report, own)

    def _close(self) -> None:
        if self._at_exit is not None:
            self._at_exit.cancel()
        self._at_exit = self._deepspeed_scale = None
        self.monitor.close()


def _save(report: Callable[[], Report], path: Path) -> None:
    """Never raises: the trainer has yet to save the model, or has an error of its own to tell."""
    try:
        report().save(path)
    except Exception as error:
        warn_without_raising(
            f"The report was not saved ({type_name(error)}: {error}). "
            "callback.monitor.report() still has it."
        )
