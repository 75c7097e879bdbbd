"""`hx.watch` for a Lightning `Trainer`."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pyhookext.errors import warn_without_raising
from pyhookext.integrations.base import CallbackBase
from pyhookext.ranks import rank_and_count

__all__ = ["WatchCallback"]


def _callback_base() -> type:
    """Lightning ships under two names, and each one's Trainer wants its own Callback class."""
    packages = ("lightning.pytorch", "pytorch_lightning")
    installed = [name for name in packages if find_spec(name.partition(".")[0])]
    bases = tuple(import_module(name).Callback for name in installed or packages)
    return type("Callback", bases, {})


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.trainer.states import TrainerState
else:
    Callback = _callback_base()


class WatchCallback(CallbackBase, Callback):
    """Watches the training passes, and keeps the monitor's state in the checkpoints.

        callback = WatchCallback(every=10, to=logger, save_to="run.html")
        Trainer(logger=logger, callbacks=[callback]).fit(module, batches)
        print(callback.monitor.report())

    `to` also takes a `TensorBoardLogger` or a `WandbLogger`.
    """

    _loaded: dict[str, Any] | None = None
    _trainer_state: TrainerState | None = None
    _step_before = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state, self._loaded = self._loaded, None
        if state is None and self._monitor is not None and trainer.global_step:
            state = self._monitor.state_dict()  # A second fit() goes on from the first.
        to = self._options.get("to")
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        sink = getattr(to, "experiment", to)
        self._start(pl_module, trainer.optimizers, scaler, sink, state)
        if state is None:
            self._start_empty_at(trainer.global_step // max(len(trainer.optimizers), 1))
        self._trainer_state = trainer.state
        # A resumed run may validate first.
        self._end_batch(stepped=False)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._step_before = trainer.global_step
        self._begin_batch()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._end_batch(stepped=trainer.global_step != self._step_before)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._fail()

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None or self._monitor is None:
            return self._loaded or {}
        # A rank that has failed saves alone, while the others wait in a collective of their own.
        alone = self._trainer_state is not None and self._trainer_state.status == "interrupted"
        if alone and self._rank == 0 and rank_and_count()[1] > 1:
            warn_without_raising(
                "Training was interrupted, so this checkpoint holds the monitor's figures from the "
                "first rank only."
            )
        return self._monitor.state_dict(all_ranks=not alone)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning calls this before there is an optimizer to watch."""
        self._loaded = state_dict

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # `test(ckpt_path=...)` loads a state too, which a later fit() must not take for its own.
        if stage != "fit":
            self._loaded = None
