"""`load_checkpoint`: any checkpoint into any wrapping of the model."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pyhookext.checkpoints import undoing
from pyhookext.checkpoints.errors import MismatchError
from pyhookext.checkpoints.formats.contents import Contents, Destination
from pyhookext.checkpoints.formats.single import blaming
from pyhookext.checkpoints.formats.sources import Source
from pyhookext.checkpoints.keys import leaf, visible
from pyhookext.checkpoints.matching import Rename
from pyhookext.checkpoints.optimizers import check_optimizer, fitted_state, load_optimizer
from pyhookext.checkpoints.planning import Plan, Target, choose
from pyhookext.checkpoints.ranks import laid_out_like
from pyhookext.checkpoints.reading import Checkpoint, open_source
from pyhookext.checkpoints.report import LoadReport, refusal
from pyhookext.checkpoints.sharing import owned
from pyhookext.checkpoints.weights import Key, Survey
from pyhookext.devices.resolving import DeviceLike, resolve_device
from pyhookext.devices.sizes import bytes_of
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
    optimizer: Optimizer | None = None,
    optimizer_key: str | None = None,
    device: DeviceLike = "cpu",
) -> LoadReport:
    """Load a path, folder, file object or state dict, whatever wrappers either side has.

        print(hx.load_checkpoint(model, "model_best.pth.tar"))

    No code from the file runs. A refused load leaves the model and the optimizer as they were.
    `key` picks one of several sets of weights, and `optimizer_key` one of several optimizers.
    `rename` is a dict of prefixes or a function of the key; None in either drops the key.
    The model's tensors stay where they are, but for those on the meta device, which go to `device`.
    """
    unwrap(model)
    check_optimizer(model, optimizer)
    home = resolve_device(device)
    contents, survey = _open(source)
    target = Target(model)
    weights, found = choose(survey, key, target, rename)
    plan = Plan(weights, found, target)
    in_doubt = _check(plan, strict)
    fitted = fitted_state(optimizer, survey, optimizer_key, plan) if optimizer else None
    others = survey.alternatives(weights)
    extras = owned({**survey.rest(weights, *others, *survey.optimizers), **contents.extras})

    with contextlib.ExitStack() as undo:
        restorable = in_doubt or (_has_load_code(target) and _size(target) <= _CHEAP_TO_COPY)
        if restorable:
            undo.callback(undoing.remember_model(target))
        keys = [*plan.values, *plan.optional, *filter(target.may_adapt, plan.missing)]
        memory = undoing.Materialized(target, keys, home, optimizer)
        undo.callback(memory.undo)
        if optimizer and fitted:
            undo.callback(undoing.remember_optimizer(optimizer))
            load_optimizer(optimizer, fitted)
        loaded, missing, unexpected = _write(plan, restorable)
        if (target.state and not loaded) or (strict and (missing or unexpected)):
            raise refusal(missing, unexpected, {}, plan.notes, matched=bool(loaded))
        undo.pop_all()
    # What a hook might have filled, but did not, must not pass for weights.
    memory.undo(but_for=[*loaded, *plan.optional])

    if left := [join(p, name) for p, _, name, tensor in tensor_slots(model) if tensor.is_meta]:
        plan.notes.append(f"Still on the meta device, with no values: {listed(left, 4)}.")
    return LoadReport(
        loaded=loaded,
        renamed={old: new for old, new in plan.pairs.items() if old != new},
        missing=missing,
        unexpected=unexpected,
        key=weights.key,
        candidates=[other.key for other in others],
        extras=extras,
        notes=plan.notes + (["Loaded the optimizer's state."] if optimizer else []),
    )


def _open(source: Source | Mapping[str, Any] | Checkpoint) -> tuple[Contents, Survey]:
    if isinstance(source, Checkpoint):
        source = {**source.extras, source.key or "state_dict": source.state_dict}
    if not isinstance(source, Mapping):
        return open_source(source, Destination(mmap=True))
    with blaming("the state dict"):
        return Contents("dict", source), Survey(source)


def _check(plan: Plan, strict: bool) -> bool:
    """Refuse what cannot load. Returns whether the rest depends on the model's own load code."""
    doubts = list(plan.misfits)
    if strict or not plan.pairs:
        doubts += [*plan.missing, *map(plan.spelled, plan.unexpected)]
    if not all(map(plan.target.may_adapt, doubts)):
        raise _refusal(plan)
    return bool(doubts)


def _refusal(plan: Plan) -> MismatchError:
    matched = bool(plan.pairs)
    return refusal(plan.missing, plan.unexpected, plan.misfits, plan.notes, matched=matched)


def _has_load_code(target: Target) -> bool:
    return bool(target.adapting) or any(leaf(key) == EXTRA_STATE for key in target.state)


def _size(target: Target) -> int:
    return sum(bytes_of(each) for each in target.state.values() if isinstance(each, Tensor))


def _write(plan: Plan, restorable: bool) -> tuple[list[str], list[str], list[str]]:
    """Returns the keys that were loaded, missing and unexpected."""
    target = plan.target
    spelled = {key: plan.spelled(key) for key in plan.unexpected} if target.adapting else {}
    offered = {key: name for key, name in spelled.items() if target.may_adapt(name)}
    state = plan.state_dict(offered)
    for key, value in state.items():
        if isinstance(value, Tensor) and leaf(key) != EXTRA_STATE:
            state[key] = laid_out_like(value, target.state.get(key))
        else:
            state[key] = owned(value)
    before = target.model.state_dict(keep_vars=True) if target.adapting and plan.missing else {}
    writes = {key: _writes(before[key]) for key in plan.missing if key in before}
    try:
        # Through the class, since `remap_on_load` would do the matching again.
        result = type(target.model).load_state_dict(target.model, state, strict=False)
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        if restorable and plan.misfits:
            raise _refusal(plan) from error
        reasons = " ".join(str(error).split())[:600]
        outcome = "Nothing was loaded." if restorable else "It is partly loaded: load it again."
        raise MismatchError(
            printable(f"The model refused a tensor. {reasons} {outcome}")
        ) from error
    if not target.adapting or result is None:
        return [key for key in target.state if key in plan.values], plan.missing, plan.unexpected

    missing = list(map(visible, result.missing_keys))
    refused = dict.fromkeys(map(visible, result.unexpected_keys))
    unexpected = [key for key in plan.unexpected if key not in offered or offered[key] in refused]
    known = set(offered.values())
    unexpected += [name for name in refused if name not in known]
    # A hook that excuses a key has not loaded it; one that renames a key has.
    filled = {key for key, count in writes.items() if _writes(before[key]) != count}
    loaded = (filled | set(plan.values)) - set(missing)
    return [key for key in target.state if key in loaded], missing, unexpected


def _writes(value: object) -> int:
    return writes_to(value) if isinstance(value, Tensor) and not is_lazy(value) else 0
