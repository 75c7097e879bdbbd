"""`load_checkpoint`: any checkpoint into any wrapping of the model."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pyhookext.arguments import check_optimizer
from pyhookext.checkpoints.errors import MismatchError
from pyhookext.checkpoints.formats.destination import Destination
from pyhookext.checkpoints.formats.sources import Source
from pyhookext.checkpoints.matching.candidates import Candidates, Key
from pyhookext.checkpoints.matching.editing import Rename, Transform
from pyhookext.checkpoints.matching.keys import leaf, visible
from pyhookext.checkpoints.matching.optimizers import fitted_state
from pyhookext.checkpoints.matching.plan import Plan
from pyhookext.checkpoints.matching.target import Target
from pyhookext.checkpoints.ranks import fsdp1, full_state_dicts, laid_out_like
from pyhookext.checkpoints.reading import Checkpoint
from pyhookext.checkpoints.report import LoadReport, refusal
from pyhookext.checkpoints.sharing import owned
from pyhookext.devices.moving import is_counter
from pyhookext.devices.resolving import DeviceLike, resolve_device
from pyhookext.devices.sizes import bytes_of
from pyhookext.errors import InvalidTypeError, UnsupportedError, type_name
from pyhookext.text import listed, printable
from pyhookext.torch_internals.serialization import EXTRA_STATE, tensor_slots, writes_to
from pyhookext.wrappers import join, unwrap

# A model with load code of its own can fail half way. Up to this size it is copied just in case.
_CHEAP_TO_COPY = 2**28


def load_checkpoint(
    model: nn.Module,
    source: Source | Mapping[str, Any] | Checkpoint,
    *,
    key: Key = None,
    strict: bool = True,
    rename: Rename = None,
    transform: Transform | None = None,
    optimizer: Optimizer | None = None,
    optimizer_key: str | None = None,
    device: DeviceLike = "cpu",
) -> LoadReport:
    """Load a path, folder, file object or state dict, whatever wrappers either side has.

        print(hx.load_checkpoint(model, "model_best.pth.tar"))

    No code from the file runs. A refused load leaves the model and the optimizer as they were.
    `key` picks one of several sets of weights, and `optimizer_key` one of several optimizers.
    `rename` is a dict of prefixes or a function of the key; None in either drops the key.
    `transform(key, tensor)` then returns a tensor, None to drop it, or a dict of keys and tensors.
    The model's tensors stay where they are, but for those on the meta device, which go to `device`.
    """
    unwrap(model)
    check_optimizer(optimizer)
    if transform is not None and not callable(transform):
        raise InvalidTypeError(f"Expected transform to be a function, but found {transform!r}.")
    home, candidates = resolve_device(device), _open(source)
    with full_state_dicts(model), contextlib.ExitStack() as undo:
        target = Target(model, optimizer)
        plan = Plan(candidates, key, target, rename, transform)
        restorable = _check(plan, strict)
        fitted = fitted_state(optimizer, candidates, optimizer_key, plan) if optimizer else {}
        extras = owned(_extras(candidates, plan))
        if restorable:
            undo.callback(target.snapshot())
        undo.callback(target.deallocate)
        adaptable = filter(target.may_adapt, plan.missing)
        target.allocate([*plan.values, *plan.optional, *adaptable], home)
        if optimizer:
            # Loading replaces the state and the groups, and leaves the old ones as they were.
            undo.callback(vars(optimizer).update, dict(vars(optimizer)))
            _write_optimizer(model, optimizer, fitted)
        loaded, missing, unexpected = _write(plan, restorable)
        if (target.state and not loaded) or (strict and (missing or unexpected)):
            raise refusal(plan, missing, unexpected)
        undo.pop_all()
    # What a hook might have filled, but did not, must not pass for weights.
    target.deallocate(but_for=[*loaded, *plan.optional])

    if left := [join(p, name) for p, _, name, tensor in tensor_slots(model) if tensor.is_meta]:
        plan.notes.append(f"Still on the meta device, with no values: {listed(left, 4)}.")
    return LoadReport(
        loaded=loaded,
        renamed={old: new for old, new in plan.pairs.items() if old != new},
        missing=missing,
        unexpected=unexpected,
        key=plan.weights.key,
        candidates=plan.other_keys,
        extras=extras,
        notes=plan.notes,
    )


def _open(source: Source | Mapping[str, Any] | Checkpoint) -> Candidates:
    source = source._as_dict() if isinstance(source, Checkpoint) else source
    if isinstance(source, Mapping):
        return Candidates.of_dict(source)
    return Candidates.read(source, Destination(mmap=True))


def _extras(candidates: Candidates, plan: Plan) -> dict[Any, Any]:
    if candidates.weights[0].is_ours:
        # All that `save_checkpoint` was given comes back, whatever it looks like.
        return candidates.rest(places=[("model",), ("optimizer",)])
    others = candidates.alternatives(plan.weights)
    return candidates.rest(plan.weights, *others, places=candidates.optimizers)


def _check(plan: Plan, strict: bool) -> bool:
    """Refuse what cannot load. Returns whether the model is to be copied for a rollback."""
    target, doubts = plan.target, list(plan.misfits)
    if offloaded := list(filter(target.is_offloaded, plan.values)):
        raise UnsupportedError(
            f"Accelerate has offloaded {listed(offloaded, 3)}, and would go on using its own copy, "
            "so nothing was loaded. Load the checkpoint before offloading or dispatching the model."
        )
    if strict or not plan.pairs:
        doubts += [*plan.missing, *map(plan.spelled, plan.unexpected)]
    if not all(map(target.may_adapt, doubts)):
        raise refusal(plan, plan.missing, plan.unexpected)
    has_load_code = bool(target.adapting) or EXTRA_STATE in map(leaf, target.state)
    sizes = (bytes_of(each) for each in target.state.values() if isinstance(each, Tensor))
    return bool(doubts) or (has_load_code and sum(sizes) <= _CHEAP_TO_COPY)


def _write(plan: Plan, restorable: bool) -> tuple[list[str], list[str], list[str]]:
    """Returns the keys that were loaded, missing and unexpected."""
    target = plan.target
    spelled = {key: plan.spelled(key) for key in plan.unexpected} if target.adapting else {}
    offered = {key: name for key, name in spelled.items() if target.may_adapt(name)}
    state = plan.state_dict(offered)
    for key, value in state.items():
        is_weight = isinstance(value, Tensor) and leaf(key) != EXTRA_STATE
        state[key] = laid_out_like(value, target.state.get(key)) if is_weight else owned(value)
    before = target.model.state_dict(keep_vars=True) if target.adapting and plan.missing else {}
    writes = {key: writes_to(before[key]) for key in plan.missing if key in before}
    try:
        # Through the class, since `remap_on_load` would do the matching again.
        result = type(target.model).load_state_dict(target.model, state, strict=False)
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        if restorable and plan.misfits:
            raise refusal(plan, plan.missing, plan.unexpected) from error
        reasons = printable(" ".join(str(error).split())[:600])
        outcome = "Nothing was loaded." if restorable else "It is partly loaded: load it again."
        raise MismatchError(f"The model refused a tensor. {reasons} {outcome}") from error
    if not target.adapting or result is None:
        return [key for key in target.state if key in plan.values], plan.missing, plan.unexpected

    missing = list(map(visible, result.missing_keys))
    refused = dict.fromkeys(map(visible, result.unexpected_keys))
    unexpected = [key for key in plan.unexpected if key not in offered or offered[key] in refused]
    known = set(offered.values())
    unexpected += [name for name in refused if name not in known]
    # A hook that excuses a key has not loaded it; one that renames a key has.
    filled = {key for key, count in writes.items() if writes_to(before[key]) != count}
    loaded = (filled | set(plan.values)) - set(missing)
    return [key for key in target.state if key in loaded], missing, unexpected


def _write_optimizer(model: nn.Module, optimizer: Optimizer, fitted: dict[str, Any]) -> None:
    """Hands over copies, since torch would keep the very tensors that it is given."""
    if wrapper := fsdp1(model):
        fitted = wrapper.optim_state_dict_to_load(model, optimizer, owned(fitted))
    else:
        held = dict(enumerate(p for group in optimizer.param_groups for p in group["params"]))
        state = {
            i: {k: _beside(held[i], k, v) for k, v in entry.items()} if i in held else owned(entry)
            for i, entry in fitted["state"].items()
        }
        fitted = {"state": state, "param_groups": owned(fitted["param_groups"])}
    try:
        optimizer.load_state_dict(fitted)
    except (KeyError, TypeError, ValueError) as error:
        raise MismatchError(
            f"This {type_name(optimizer)} refused the saved state ({error!r}), so nothing was "
            "loaded. Leave optimizer= out to load the weights alone."
        ) from error


def _beside(parameter: Tensor, field: str, value: Any) -> Any:
    if isinstance(value, Tensor) and is_counter(field):
        # Torch moves it from here if the optimizer is fused or capturable.
        return value.to("cpu", copy=True)
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    if not is_dense or is_lazy(parameter) or value.shape != parameter.shape:
        return owned(value)
    # Fused kernels need the parameter's own strides.
    return torch.empty_like(parameter, dtype=value.dtype).copy_(laid_out_like(value, parameter))
