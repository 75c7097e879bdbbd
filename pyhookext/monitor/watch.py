"""`hx.watch` and the `Monitor` that it returns."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pyhookext.arguments import whole_number
from pyhookext.errors import InvalidValueError
from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.compiled import eagerly
from pyhookext.hooks.masks import Mask
from pyhookext.hooks.observer import Observer
from pyhookext.hooks.selection import Layers, select
from pyhookext.hooks.sites import LAYER_ATS, Sites, parse_at
from pyhookext.kernels.binning import Bins, binning_for
from pyhookext.monitor import ranks, saved_state, stepper
from pyhookext.monitor.channels import ChannelChooser, ChannelDim
from pyhookext.monitor.parameters import PARAMETER_ATS, Parameters, owners
from pyhookext.monitor.reader import Reader
from pyhookext.monitor.recorder import Recorder, Settings
from pyhookext.ranks import rank_and_count
from pyhookext.reports.nonfinite import NonFinite
from pyhookext.reports.report import Report, StatsMapping
from pyhookext.reports.sinks import sender_for
from pyhookext.reports.snapshot import Snapshot
from pyhookext.statistics.masks import as_bool_mask
from pyhookext.wrappers import named_layers


class Monitor(Observer, StatsMapping):
    """From layer name to the `Stats` of everything seen since the start or `reset()`."""

    def __init__(
        self, attachment: Attachment, recorder: Recorder, reader: Reader, steps: stepper.Stepper
    ) -> None:
        Observer.__init__(self, attachment)
        StatsMapping.__init__(self, attachment.sites, reader)
        self._recorder, self._reader, self._stepper = recorder, reader, steps

    def step(self) -> None:
        """End a step. Given an optimizer, the monitor does this by itself."""
        eagerly(self._stepper.step)

    def mask(self, mask: Tensor | None) -> None:
        """Leave the positions where `mask` is 0 out of the following passes and their gradients.

        It covers the leading dimensions, such as batch and token. None removes it.
        """
        self._attachment.mask = None if mask is None else Mask(as_bool_mask(mask))

    def pause(self) -> None:
        """Leave the following passes out, as for validation, until `resume()`."""
        self._attachment.suspended = True

    def resume(self) -> None:
        self._attachment.suspended = False

    def history(self, name: str, at: str | None = None) -> dict[str, Tensor]:
        """`"step"` and each count and float of `Stats`, with an entry per recorded step."""
        site = self.at(at or self._at)._site_with_data(name)
        return self._reader.records([site])[site].history()

    def first_nonfinite(self) -> NonFinite | None:
        """The `step`, `name` and `at` where NaN or infinity began, or None."""
        return self._reader.first_nonfinite()

    def report(self, all_ranks: bool = False) -> Report:
        """A frozen copy on the host. With `all_ranks`, every process must call it."""
        records, step, kinds = self._everything(all_ranks)
        recorder, count = self._recorder, rank_and_count()[1] if all_ranks else 1
        scaled = recorder.scaler is not None
        snapshot = Snapshot(records, step, recorder.settings.every, scaled, count)
        return Report(Sites.from_dicts(self._sites.as_dict(), {"layers": kinds.items()}), snapshot)

    def reset(self) -> None:
        """Forget what was seen, history included, and go on watching and counting steps."""
        self._reader.reset()

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        """What a resumed run needs. With `all_ranks`, every process must call it."""
        records, step, _ = self._everything(all_ranks)
        saved = saved_state.Saved(records, step, 0 if all_ranks else rank_and_count()[0])
        return saved_state.encode(saved, self._recorder.settings.binning)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`, in place of what was seen so far.

        Among several processes, the rank that saved it takes the figures, so that they count once.
        The others take only the step.
        """
        records, step, saved_by = saved_state.decode(state, self._recorder.settings.binning)
        if others := sorted({at for _, at in records} - set(self._sites.ats)):
            raise InvalidValueError(
                f"Expected a state of {', '.join(self._sites.ats)}, but it also holds "
                f"{', '.join(others)}. Pass watch the at= that the state was made with."
            )
        self._reader.reset()
        rank, count = rank_and_count()
        self._reader.carried = records if saved_by % count == rank else {}
        self._stepper.resume_at(step)

    def close(self) -> None:
        super().close()
        self._stepper.close()

    def __str__(self) -> str:
        return str(self.report())

    def _everything(self, all_ranks: bool) -> ranks.Merged:
        records = self._reader.records()
        histories = (each.statement.history for each in records.values())
        # The replays of a CUDA graph end steps that only the device has counted.
        step = max([self._recorder.step, *(int(x[-1, 0]) + 1 for x in histories if len(x))])
        own = ranks.Merged(records, step, self._sites.kinds)
        return ranks.merge_ranks(own, self._recorder.settings.binning) if all_ranks else own


def watch(
    model: nn.Module,
    layers: Layers = None,
    *,
    at: str | Iterable[str] = ("output", "grad_output"),
    histogram: bool | Bins = True,
    channel_dim: ChannelDim = None,
    every: int = 1,
    history: int = 1000,
    optimizer: torch.optim.Optimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
    to: Any = None,
    on_nonfinite: Literal["record", "warn", "raise"] = "record",
) -> Monitor:
    """Keep running statistics of a model's layers, on their own devices.

        mon = hx.watch(model, optimizer=optimizer)
        train(model, optimizer)
        print(mon.report())
        mon["fc1"].std, mon.history("fc1", at="grad_output")["l2"], mon.first_nonfinite()

    `layers=None` watches every leaf module. One step in `every` is recorded, and the last `history`
    of those are kept. `scaler` takes a GradScaler's scale out of the gradients. `to` is a
    TensorBoard writer, a W&B run or a function, and gets each recorded step.
    """
    ats, named = parse_at(at, LAYER_ATS + PARAMETER_ATS), dict(named_layers(model))
    chosen = select(named, layers)
    settings = Settings(
        binning_for(histogram),
        None if channel_dim is None else ChannelChooser(channel_dim, named),
        whole_number("every", every, 1),
        whole_number("history", history, 0),
    )
    policy, send = stepper.checked_policy(on_nonfinite), sender_for(to)
    optimizer = stepper.checked_optimizer(optimizer)
    recorder = Recorder(settings)
    recorder.scaler = stepper.checked_scaler(scaler)
    wants_parameters = any(each in PARAMETER_ATS for each in ats)
    owned = owners(named, None if layers is None else chosen) if wants_parameters else {}

    attachment = Attachment(model, list(chosen), ats, recorder)
    recorder.sites = attachment.sites
    recorder.sites.add_parameters(owned)
    reader = Reader(recorder)
    steps = stepper.Stepper(recorder, reader, Parameters(recorder, owned), policy, send)
    steps.follow(optimizer)
    return Monitor(attachment, recorder, reader, steps)
