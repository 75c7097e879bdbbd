"""`hx.watch`: checks the arguments, and puts a monitor together."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
from torch import nn

from pyhookext.arguments import whole_number
from pyhookext.devices.sizes import memory_of
from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.selection import Layers, select
from pyhookext.hooks.sites import LAYER_ATS, parse_at
from pyhookext.kernels.binning import Bins, binning_for
from pyhookext.kernels.site_state import ENTRY_WORDS
from pyhookext.monitor.audit import Audit
from pyhookext.monitor.block_outputs import attach_to_blocks
from pyhookext.monitor.channels import ChannelChooser, ChannelDim
from pyhookext.monitor.guard import POLICIES, Guard, Policy
from pyhookext.monitor.guard.kept_calls import KeptCalls
from pyhookext.monitor.model_sink import ModelSink
from pyhookext.monitor.monitor import Monitor
from pyhookext.monitor.parameter_sites import ParameterSites
from pyhookext.monitor.parameters import PARAMETER_ATS, Parameters
from pyhookext.monitor.reader import Reader
from pyhookext.monitor.recorder import SPARE_ROWS, Recorder, Settings
from pyhookext.monitor.step_log import StepLog, checked_folder
from pyhookext.monitor.stepper import Stepper
from pyhookext.reports.sinks import sender_for
from pyhookext.wrappers import named_layers

__all__ = ["Monitor", "watch"]

_SURELY_FITS = 2**30


def watch(
    model: nn.Module,
    layers: Layers = None,
    *,
    at: str | Iterable[str] = ("output", "grad_output"),
    histogram: bool | Bins = True,
    channel_dim: ChannelDim = None,
    every: int = 1,
    histogram_every: int = 1,
    history: int = 1000,
    optimizer: torch.optim.Optimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
    to: Any = None,
    log: str | os.PathLike[str] | None = None,
    on_nonfinite: Literal["record", "warn", "raise", "skip"] = "record",
    on_spike: Literal["record", "warn", "raise", "skip"] = "record",
    explain: bool = False,
) -> Monitor:
    """Keep running statistics of a model's layers, on their own devices.

        mon = hx.watch(model, optimizer=optimizer)
        train(model, optimizer)
        print(mon.report())
        mon["fc1"].std, mon.history("fc1", at="grad_output")["l2"], mon.first_nonfinite()

    `layers=None` watches every layer. One step in `every` is recorded, one of those in
    `histogram_every` also fills the histograms, and the last `history` are kept. `scaler` takes a
    GradScaler's scale out of the gradients. `to` is a TensorBoard writer, a W&B run or a function,
    and gets each recorded step. `log` is a folder that gets the whole run, for `hx.open_run`.

    `on_nonfinite`, `on_spike` and `explain` turn on a check of every step, whatever `every` is.
    `explain` replays a step that went wrong, to find the op, the line and the samples.
    """
    ats, named = parse_at(at, LAYER_ATS + PARAMETER_ATS), dict(named_layers(model))
    # It is read twice.
    layers = list(layers) if isinstance(layers, Iterator) else layers
    chosen = select(named, layers)
    recorder = Recorder(
        Settings(
            binning_for(histogram),
            None if channel_dim is None else ChannelChooser(channel_dim, named),
            _count("every", every, 1),
            _history(history, len(chosen) * len(ats), model),
            _count("histogram_every", histogram_every, 1),
        )
    )
    send, folder = sender_for(to), checked_folder(log)
    optimizer, recorder.scaler = _optimizer(optimizer), _scaler(scaler)
    policy = Policy(
        _policy("on_nonfinite", on_nonfinite, optimizer), _policy("on_spike", on_spike, optimizer)
    )
    if not isinstance(explain, bool):
        raise InvalidTypeError(f"Expected explain to be True or False, but found {explain!r}.")
    guarded = explain or policy != Policy()

    reader, everything = Reader(recorder), Parameters(model, copied=guarded)
    wanted = any(each in PARAMETER_ATS for each in ats)
    parameters = Parameters(model if wanted else None, [""] if layers is None else chosen)
    parameter_sites = ParameterSites(recorder, parameters)
    guard = Guard(recorder, reader, everything, policy) if guarded else None
    sink = ModelSink(recorder, parameter_sites, guard)

    with contextlib.ExitStack() as on_failure:
        attachment = Attachment(model, layers, ats, recorder)
        on_failure.callback(attachment.close)
        recorder.sites.add_parameters(parameters.names())
        recorder.last_site = next(reversed(chosen), ""), "output"
        of_model = Attachment(model, "", sink.ats, sink)
        on_failure.callback(of_model.close)
        of_model.sites.quiet = True
        if layers is None and "output" in ats:
            sink.of_blocks = attach_to_blocks(model, named, recorder)
        for each in sink.of_blocks:
            on_failure.callback(each.close)
        steps = Stepper(
            recorder, reader, parameter_sites, policy.nonfinite, guard, sink, attachment, send
        )
        on_failure.callback(steps.close)
        if folder:
            steps.log = StepLog(steps, folder, recorder, reader, everything)
        if guard:
            guard.incidents.folder = folder
            guard.calls = KeptCalls(model, recorder) if explain else None
        if optimizer is not None:
            steps.audit = Audit(recorder, reader, everything)
        steps.follow(optimizer)
        on_failure.pop_all()
    return Monitor((attachment, of_model, *sink.of_blocks), recorder, reader, steps, everything)


def _count(name: str, value: Any, least: int) -> int:
    if (count := whole_number(name, value, least)) >= 2**63:
        raise InvalidValueError(f"Expected {name} to be below 2**63, but found {value!r}.")
    return count


def _history(history: Any, sites: int, model: nn.Module) -> int:
    """It is allocated whole by the first step, which must not be the one to fail."""
    length, device = _count("history", history, 0), next(model.parameters(), torch.empty(0)).device
    needed = length * (sites + SPARE_ROWS) * ENTRY_WORDS * 8
    if needed > _SURELY_FITS and needed > (memory := memory_of(device)):
        raise InvalidValueError(
            f"Expected a history that fits in memory, but {length:,} steps of these sites take "
            f"{needed / 2**30:,.0f} GiB, and there are {memory / 2**30:,.0f}. Lower history=, or "
            "raise every= so that it reaches further back."
        )
    return length


def _policy(name: str, policy: str, optimizer: torch.optim.Optimizer | None) -> str:
    if policy not in POLICIES:
        raise InvalidValueError(
            f"Expected {name} to be one of {', '.join(map(repr, POLICIES))}, but found {policy!r}."
        )
    if policy == "skip" and optimizer is None:
        raise InvalidValueError(
            f"Expected optimizer= with {name}='skip', since it is the optimizer's step that is "
            "skipped. With several optimizers, pass 'raise' and call mon.step() before them."
        )
    if policy == "skip" and isinstance(optimizer, torch.optim.LBFGS):
        raise InvalidValueError(
            f"Expected {name} to be 'raise' or 'warn' for LBFGS, but found 'skip'. LBFGS changes "
            "the weights between its evaluations, so its step cannot be left out."
        )
    return policy


def _optimizer(optimizer: Any) -> torch.optim.Optimizer | None:
    # Accelerate and Lightning wrap the optimizer, and call the step of the one inside.
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if optimizer is None or isinstance(optimizer, torch.optim.Optimizer):
        return optimizer
    raise InvalidTypeError(
        f"Expected one torch.optim.Optimizer, but found {type_name(optimizer)}. "
        "With several, pass none and call step() after the last of them."
    )


def _scaler(scaler: Any) -> torch.amp.GradScaler | None:
    if scaler is None or isinstance(scaler, torch.amp.GradScaler):
        return scaler if scaler is not None and scaler.is_enabled() else None
    raise InvalidTypeError(f"Expected a torch.amp.GradScaler, but found {type_name(scaler)}.")
