"""Fitting a saved optimizer state to a live optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pyhookext.checkpoints.errors import ChoiceError, MismatchError
from pyhookext.checkpoints.matching import shapes_agree
from pyhookext.checkpoints.planning import Plan
from pyhookext.checkpoints.ranks import laid_out_like
from pyhookext.checkpoints.sharing import owned
from pyhookext.checkpoints.weights import Survey, key_text
from pyhookext.devices.moving import is_counter
from pyhookext.errors import InvalidTypeError, UnsupportedError, type_name
from pyhookext.text import listed
from pyhookext.torch_internals.serialization import is_fsdp1

# How an optimizer runs is the live one's business: `capturable` from a GPU fails on a CPU.
_IMPLEMENTATION = ("fused", "capturable", "foreach", "differentiable")
# Settings that tell the algorithms apart, and that every version of each has had.
_TELLING = {"betas", "dampening", "alpha", "rho", "lr_decay", "etas", "lambd", "beta2_decay"}
# Other entries may be factored or quantized.
_SHAPED_LIKE_THE_PARAMETER = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"),
}


def check_optimizer(model: nn.Module, optimizer: object) -> None:
    if optimizer is None:
        return
    if not isinstance(optimizer, Optimizer):
        raise InvalidTypeError(
            f"Expected a torch.optim.Optimizer, but found {type_name(optimizer)}. "
            "Pass the optimizer itself."
        )
    if any(map(is_fsdp1, model.modules())):
        raise UnsupportedError(
            "An optimizer under FullyShardedDataParallel holds flattened shards. Leave optimizer= "
            "out and use FSDP.optim_state_dict, or shard with fully_shard."
        )


def fitted_state(
    optimizer: Optimizer, survey: Survey, key: str | None, plan: Plan
) -> dict[str, Any]:
    """What to pass to `optimizer.load_state_dict`, from the one state in the file that fits."""
    states = {key_text(steps): state for steps, state in survey.optimizers.items()}
    if not states:
        raise MismatchError(
            "Expected an optimizer's state, but the checkpoint has none, so nothing was loaded. "
            "Leave optimizer= out to load the weights alone."
        )
    if key is not None and key not in states:
        raise ChoiceError(
            f"Expected an optimizer's state under {key!r}, but found one only under "
            f"{listed(states)}. Pass one of those as optimizer_key."
        )
    fitting, reasons = {}, []
    for name in states if key is None else [key]:
        try:
            fitting[name] = _fit(optimizer, states[name], plan)
        except MismatchError as error:
            reasons.append(f"{name!r} {error}")
        except (AttributeError, KeyError, TypeError):
            reasons.append(f"{name!r} is not laid out as torch's optimizers are")
    if len(fitting) > 1:
        raise MismatchError(
            f"Expected one optimizer's state to fit, but {listed(fitting)} do. "
            f"Choose one with optimizer_key={next(iter(fitting))!r}."
        )
    if not fitting:
        raise MismatchError(
            f"The saved state does not fit this {type_name(optimizer)}, so nothing was loaded: "
            f"{'; '.join(reasons[:3])}. Build the optimizer as it was when saved, or leave it out."
        )
    return next(iter(fitting.values()))


def _label(saved_id: Any) -> str:
    """Ids may be numbers, names or, in a whole pickled optimizer, the parameters themselves."""
    return str(saved_id if isinstance(saved_id, str | int) else id(saved_id))


def _fit(optimizer: Optimizer, saved: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    groups = saved["param_groups"]
    sizes, live_sizes = ([len(g["params"]) for g in x] for x in (groups, optimizer.param_groups))
    if sizes != live_sizes:
        raise MismatchError(
            f"has groups of {sizes} parameters where the optimizer has {live_sizes}"
        )
    entries = {_label(saved_id): entry for saved_id, entry in saved.get("state", {}).items()}
    names = {id(tensor): key for key, tensor in plan.target.state.items()}
    fitted: dict[str, Any] = {"state": {}, "param_groups": []}
    count = 0
    for group, live in zip(groups, optimizer.param_groups, strict=True):
        if (_TELLING & set(group)) - set(live) or (_TELLING & set(optimizer.defaults)) - set(group):
            raise MismatchError(f"is another kind of optimizer's, with {listed(group)}")
        labels = _in_live_order(group, live["params"], plan)
        for number, (label, parameter) in enumerate(
            zip(labels, live["params"], strict=True), count
        ):
            if label in entries:
                name = names.get(id(parameter), f"parameter {number}")
                fitted["state"][number] = _checked(entries.pop(label), parameter, name)
        settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        settings = {**live, **owned(settings), **{k: live[k] for k in _IMPLEMENTATION if k in live}}
        fitted["param_groups"].append(
            {**settings, "params": list(range(count, count + len(labels)))}
        )
        count += len(labels)
    # Some optimizers keep state that belongs to no parameter.
    loose = {k: v for k, v in saved.get("state", {}).items() if isinstance(k, str) and k in entries}
    fitted["state"].update(owned(loose))
    return fitted


def _in_live_order(group: Mapping[str, Any], parameters: list[Tensor], plan: Plan) -> list[str]:
    """The saved ids, by name where the file has names, and otherwise by position."""
    labels = [_label(saved_id) for saved_id in group["params"]]
    noted = (plan.weights.mark or {}).get("parameter_names", {})
    names = group.get("param_names") or [noted.get(label, label) for label in labels]
    owners = [plan.parameter_named(name) for name in names]
    if len(owners) != len(labels) or any(owner is None for owner in owners):
        return labels
    by_owner = dict(zip(map(id, owners), labels, strict=True))
    if set(by_owner) != set(map(id, parameters)):
        raise MismatchError(f"has a group for other parameters: {listed(names, 3)}")
    return [by_owner[id(parameter)] for parameter in parameters]


def _checked(entry: Mapping[str, Any], parameter: Tensor, name: str) -> Mapping[str, Any]:
    for field in _SHAPED_LIKE_THE_PARAMETER.intersection(entry):
        value = entry[field]
        if isinstance(value, Tensor) and value.dim() and not shapes_agree(value, parameter):
            raise MismatchError(
                f"has {field} of shape {tuple(value.shape)} for {name!r}, "
                f"whose shape is {tuple(parameter.shape)}"
            )
    return entry


def load_optimizer(optimizer: Optimizer, fitted: dict[str, Any]) -> None:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    state = dict(fitted["state"])
    for number, parameter in enumerate(parameters):
        if number in state:
            state[number] = {k: _beside(parameter, k, v) for k, v in state[number].items()}
    try:
        optimizer.load_state_dict({**fitted, "state": state})
    except (KeyError, TypeError, ValueError) as error:
        raise MismatchError(
            f"This {type_name(optimizer)} refused the saved state ({error!r}), so nothing was "
            "loaded. Leave optimizer= out to load the weights alone."
        ) from error


def _beside(parameter: Tensor, field: str, value: Any) -> Any:
    """A copy, since torch would keep the very tensor that it is given."""
    if not isinstance(value, Tensor):
        return owned(value)
    if is_counter(field):
        # Torch moves it from here if the optimizer is fused or capturable.
        return value.to("cpu", copy=True)
    if is_lazy(parameter) or value.shape != parameter.shape or value.layout != torch.strided:
        return value.clone()
    # Fused kernels need the parameter's own strides.
    return torch.empty_like(parameter, dtype=value.dtype).copy_(laid_out_like(value, parameter))
