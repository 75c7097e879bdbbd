"""`hx.watch` for the Transformers `Trainer`."""

import functools
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from pyhookext.errors import InvalidValueError, notify, type_name
from pyhookext.files import replacing
from pyhookext.hooks.selection import Layers
from pyhookext.integrations.base import CallbackBase

__all__ = ["WatchCallback"]

_STATE_FILE = "pyhookext_monitor.pt"


class WatchCallback(CallbackBase, TrainerCallback):
    """Watches the training passes, and keeps the monitor's state in the checkpoints.

    callback = WatchCallback(every=10, save_to="run.html")
    Trainer(model, args, train_dataset=data, callbacks=[callback]).train()
    print(callback.monitor.report())
    """

    def __init__(
        self, layers: Layers = None, *, save_to: str | PathLike[str] | None = None, **options: Any
    ) -> None:
        super().__init__(layers, save_to=save_to, **options)
        _tell_callbacks_of_failures()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        # The first rank takes the figures of all, so the others need not see the file.
        resumed = state.global_step > 0 and state.is_world_process_zero
        saved = _saved_state(args, state.global_step) if resumed else None
        optimizer = parts["optimizer"]
        scaler = getattr(optimizer, "scaler", None)
        self._start(parts["model"], [optimizer], scaler, self._options.get("to"), saved)
        if saved is None:
            self._start_empty_at(state.global_step)
        # With eval_on_start, an evaluation comes first.
        self._end_batch(stepped=False)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._begin_batch()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Unlike at `on_step_end`, the gradients are still there."""
        self._end_batch(stepped=True)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        saved = self.monitor.state_dict(all_ranks=True)
        folder = _checkpoint(args, state.global_step)
        # A hyperparameter search keeps its checkpoints elsewhere.
        if state.is_world_process_zero and folder.is_dir():
            with replacing(folder / _STATE_FILE) as temporary:
                torch.save(saved, temporary)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._finish()


@functools.cache
def _tell_callbacks_of_failures() -> None:
    """The Trainer has no event for a failure, and hands its callbacks no reference to itself."""
    train = Trainer.train

    @functools.wraps(train)
    def train_and_tell(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        try:
            return train(trainer, *args, **kwargs)
        except BaseException:
            for callback in trainer.callback_handler.callbacks:
                if isinstance(callback, WatchCallback):
                    callback._fail()
            raise

    Trainer.train = train_and_tell  # type: ignore[method-assign, assignment]


def _checkpoint(args: TrainingArguments, step: int) -> Path:
    return Path(args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{step}")


def _saved_state(args: TrainingArguments, step: int) -> Any:
    """The Trainer does not tell callbacks which folder it resumed from."""
    named = args.resume_from_checkpoint
    folders = [*([Path(named)] if isinstance(named, str | Path) else []), _checkpoint(args, step)]
    for file in (folder / _STATE_FILE for folder in folders):
        if not file.is_file():
            continue
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise InvalidValueError(
                f"Expected a monitor's state in {file}, but it cannot be read "
                f"({type_name(error)}). Delete it to resume without the earlier figures."
            ) from error
        if not isinstance(saved, dict) or saved.get("step", step) == step:
            return saved
    notify(
        f"The monitor starts empty at step {step}: there is no {_STATE_FILE} of that step in "
        f"{' or '.join(map(str, folders))}. For a checkpoint elsewhere, name it in "
        "TrainingArguments(resume_from_checkpoint=...) too."
    )
    return None
