"""What `hx.watch` returns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from pyhookext.errors import InvalidValueError
from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.compiled import eagerly
from pyhookext.hooks.masks import Mask
from pyhookext.hooks.observer import Observer
from pyhookext.monitor import ranks, saved_state
from pyhookext.monitor.parameters import Parameters
from pyhookext.monitor.reader import Reader
from pyhookext.monitor.recorder import Recorder
from pyhookext.monitor.stepper import Stepper
from pyhookext.ranks import rank_and_count
from pyhookext.record.codec import plain_binning
from pyhookext.record.incident import Incident, incidents_of
from pyhookext.record.nonfinite import NonFinite, first_nonfinite
from pyhookext.record.record import BLOCK_OUTPUT, LEARNING_RATE, MODEL_INPUT, MODEL_OUTPUT, Record
from pyhookext.reports.report import Report, StatsMapping
from pyhookext.statistics.masks import as_bool_mask
from pyhookext.torch_internals.sharding import tensor_parallel_leader


class Monitor(Observer, StatsMapping):
    """From layer name to the `Stats` of everything seen since the start or `reset()`."""

    # Models that the first release pickled with their monitor have neither.
    _of_model: tuple[Attachment, ...] = ()
    _parameters = Parameters(None)

    def __init__(
        self,
        attachments: tuple[Attachment, ...],
        recorder: Recorder,
        reader: Reader,
        stepper: Stepper,
        parameters: Parameters,
    ) -> None:
        """The attachments are those to the chosen layers, the model itself, and its blocks."""
        Observer.__init__(self, attachments[0])
        StatsMapping.__init__(self, attachments[0].sites, reader)
        self._of_model, self._parameters = attachments[1:], parameters
        self._recorder, self._reader, self._stepper = recorder, reader, stepper

    def step(self) -> None:
        """End a step. Given an optimizer, the monitor does this by itself."""
        eagerly(self._stepper.step)

    def mask(self, mask: Tensor | None) -> None:
        """Leave the positions where `mask` is 0 out of the following passes and their gradients.

        It covers the leading dimensions, such as batch and token. None removes it.
        """
        kept = None if mask is None else Mask(as_bool_mask(mask))
        for attachment in (self._attachment, *self._of_model):
            attachment.mask = kept

    def pause(self) -> "_Pause":
        """Leave the following passes out, until `resume()` or the end of `with mon.pause():`."""
        pause = _Pause(self, self._recorder.suspended)
        self._suspend(True)
        return pause

    def resume(self) -> None:
        self._suspend(False)

    def history(self, name: str, at: str | None = None) -> dict[str, Tensor]:
        """`"step"` and each count and float of `Stats`, with an entry per recorded step."""
        site = self.at(at or self._at)._site_with_data(name)
        return self._reader.record([site]).steps_of(0)

    @property
    def incidents(self) -> tuple[Incident, ...]:
        """The steps that tripped the guard, oldest first."""
        carried, guard = self._reader.carried, self._stepper.guard
        return *(incidents_of(carried) if carried else ()), *(guard.incidents.kept if guard else ())

    def first_nonfinite(self) -> NonFinite | None:
        """The `step`, `name` and `at` where NaN or infinity began, or None."""
        reader = self._reader
        return first_nonfinite(reader.with_carried(reader.moments_only(reader.states())))

    def report(self, all_ranks: bool = False) -> Report:
        """A frozen copy on the host. With `all_ranks`, every process must call it."""
        return Report(self._record(all_ranks))

    def reset(self) -> None:
        """Forget what was seen, history included, and go on watching and counting steps."""
        self._stepper.reset()
        self._recorder.reset()
        self._reader.carried = None

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        """What a resumed run needs. With `all_ranks`, every process must call it."""
        if self._stepper.log:
            self._stepper.log.end_window()
        return saved_state.encode(self._record(all_ranks), 0 if all_ranks else rank_and_count()[0])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`, in place of what was seen so far.

        Among several processes, the rank that saved it takes the figures, so that they count once.
        The others take only the step.
        """
        record, saved_by = saved_state.decode(state)
        if record.run.binning != (binning := self._recorder.settings.binning):
            raise InvalidValueError(
                f"Expected a state with the bins {plain_binning(binning)!r}, but found "
                f"{plain_binning(record.run.binning)!r}. Pass watch the histogram= that the state "
                "was made with."
            )
        known = {*self._sites.ats, BLOCK_OUTPUT, LEARNING_RATE, MODEL_INPUT, MODEL_OUTPUT}
        if others := sorted({each.at for each in record.sites} - known):
            raise InvalidValueError(
                f"Expected a state of {', '.join(self._sites.ats)}, but it also holds "
                f"{', '.join(others)}. Pass watch the at= that the state was made with."
            )
        self.reset()
        rank, count = rank_and_count()
        if saved_by % count == rank:
            self._reader.carried = replace(record, chosen=self._reader.blank(whole=False).chosen)
        self._sites.called = {**record.chosen.called, **self._sites.called}
        self._stepper.resume_at(record.run.steps)

    def close(self) -> None:
        self._stepper.close()
        for attachment in self._of_model:
            attachment.close()
        super().close()

    def __str__(self) -> str:
        return str(self.report())

    def _suspend(self, suspended: bool) -> None:
        self._recorder.suspended = suspended
        for attachment in (self._attachment, *self._of_model):
            attachment.suspended = suspended

    def _record(self, all_ranks: bool) -> Record:
        self._attachment.follow_model()
        self._stepper.finish_events()
        live, model = self._reader.live(), self._parameters.model
        if model is not None and rank_and_count()[1] > 1:
            live = ranks.with_tensor_parallel_parts(live, tensor_parallel_leader(model))
        record = self._reader.with_carried(live)
        return ranks.merge_ranks(record) if all_ranks else record


class _Pause:
    """Ends with its `with` block, unless the monitor was paused before."""

    def __init__(self, monitor: Monitor, was_paused: bool) -> None:
        self._monitor, self._was_paused = monitor, was_paused

    def __enter__(self) -> Monitor:
        return self._monitor

    def __exit__(self, *exception: object) -> None:
        self._monitor._suspend(self._was_paused)
