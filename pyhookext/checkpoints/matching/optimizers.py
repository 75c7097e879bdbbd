"""Fitting a saved optimizer state to a live optimizer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pyhookext.checkpoints.errors import ChoiceError, MismatchError
from pyhookext.checkpoints.matching.candidates import Candidates, key_text
from pyhookext.checkpoints.matching.keys import canonical
from pyhookext.checkpoints.matching.pairing import shapes_agree
from pyhookext.checkpoints.matching.plan import Plan
from pyhookext.checkpoints.ranks import fsdp1
from pyhookext.errors import type_name
from pyhookext.text import listed

# How an optimizer runs is the live one's business: `capturable` from a GPU fails on a CPU.
_KEPT_LIVE = ("fused", "capturable", "foreach", "differentiable", "params", "param_names")
# Settings that tell the algorithms apart, and that every version of each has had.
_TELLING = {"betas", "dampening", "alpha", "rho", "lr_decay", "etas", "lambd", "beta2_decay"}
# Other entries may be factored or quantized.
_SHAPED_LIKE_THE_PARAMETER = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"),
}
_BY_POSITION = "The file does not name its parameters, so they were matched by position."


def fitted_state(
    optimizer: Optimizer, candidates: Candidates, key: str | None, plan: Plan
) -> dict[str, Any]:
    """A state dict for `optimizer`, from the one state in the file that fits."""
    states = {key_text(steps): state for steps, state in candidates.optimizers.items()}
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
    fitter, fitting, reasons = _Fitter(optimizer, plan), {}, []
    # The names that `save_checkpoint` noted are those of this one.
    noted = {"optimizer": (plan.weights.mark or {}).get("parameter_names", {})}
    for name in states if key is None else [key]:
        try:
            fitting[name] = fitter.fit(states[name], noted.get(name, {}))
        except MismatchError as error:
            reasons.append(f"{name!r} {error}")
        except (AttributeError, KeyError, TypeError):
            reasons.append(f"{name!r} is not laid out as torch's optimizers are")
    if not fitting:
        raise MismatchError(
            f"The saved state does not fit this {type_name(optimizer)}, so nothing was loaded: "
            f"{'; '.join(reasons[:3])}. Build the optimizer as it was when saved, or leave it out."
        )
    first = next(iter(fitting))
    if len(fitting) > 1 and not (plan.weights.is_ours and first == "optimizer"):
        raise MismatchError(
            f"Expected one optimizer's state to fit, but {listed(fitting)} do. "
            f"Choose one with optimizer_key={first!r}."
        )
    state, by_position = fitting[first]
    plan.notes.append("Loaded the optimizer's state." + (f" {_BY_POSITION}" if by_position else ""))
    return state


class _Fitter:
    def __init__(self, optimizer: Optimizer, plan: Plan) -> None:
        self._optimizer, self._plan, state = optimizer, plan, plan.target.state
        self._names = {id(tensor): key for key, tensor in state.items()}
        self._by_form = {canonical(key): name for key, name in plan.pairs.items()}
        # For each group, its parameters under the ids that a state dict gives them.
        self._groups: list[dict[Any, Tensor]] = []
        if wrapper := fsdp1(plan.target.model):
            for group in wrapper.optim_state_dict(plan.target.model, optimizer)["param_groups"]:
                held = set(group["params"])
                self._groups.append({key: state[key] for key in state if key in held})
        else:
            for group in optimizer.param_groups:
                self._groups.append(dict(enumerate(group["params"], sum(map(len, self._groups)))))
        # The checkpoint's key for each parameter, and its place there.
        self._keys: dict[int, tuple[int, str]] = {}
        for place, key in enumerate(key for key in plan.pairing.names if key in plan.pairs):
            self._keys.setdefault(id(state[plan.pairs[key]]), (place, key))

    def fit(self, saved: Any, noted: Mapping[str, str]) -> tuple[dict[str, Any], bool]:
        """The state dict, and whether it rests on the order of the parameters."""
        saved = saved if "param_groups" in saved else self._unflattened(saved)
        groups = saved["param_groups"]
        sizes, wanted = [len(each["params"]) for each in groups], list(map(len, self._groups))
        if sizes != wanted:
            raise MismatchError(f"has groups of {sizes} parameters; the optimizer has {wanted}")
        own = saved.get("state", {})
        entries = {_label(saved_id): entry for saved_id, entry in own.items()}
        state, settings, by_position = {}, [], False
        for index, (group, held) in enumerate(zip(groups, self._groups, strict=True)):
            live, usual = self._optimizer.param_groups[index], set(self._optimizer.defaults)
            if _TELLING & ((set(group) - set(live)) | (usual - set(group))):
                raise MismatchError(f"is another kind of optimizer's, with {listed(group)}")
            labels = [_label(saved_id) for saved_id in group["params"]]
            names = group.get("param_names") or [noted.get(label, label) for label in labels]
            named = dict(zip(map(self._parameter, names), labels, strict=False))
            named.pop(None, None)
            if not named.keys() <= set(map(id, held.values())):
                raise MismatchError(f"has a group for other parameters: {listed(names, 3)}")
            unnamed = [id(each) for each in held.values() if id(each) not in named]
            if unnamed and any(map(entries.get, labels)):
                self._refuse_reordered(unnamed)
                by_position, taken = True, set(named.values())
                named.update(zip(unnamed, (x for x in labels if x not in taken), strict=False))
            for number, parameter in held.items():
                if (label := named.get(id(parameter), "")) in entries:
                    state[number] = self._checked(entries.pop(label), parameter, number)
            kept = {name: value for name, value in group.items() if name not in _KEPT_LIVE}
            settings.append({**live, **kept, "params": list(held)})
        # Some optimizers keep state that belongs to no parameter.
        state |= {key: value for key, value in own.items() if type(key) is str and key in entries}
        return {"state": state, "param_groups": settings}, by_position

    def _parameter(self, name: str) -> int | None:
        """The id of the model's tensor for a saved name, which may have other wrappers."""
        key = self._plan.pairs.get(name) or self._by_form.get(canonical(name))
        return id(self._plan.target.state[key]) if key else None

    def _refuse_reordered(self, ids: list[int]) -> None:
        """Positions mean nothing if the model's layers have changed places since the save."""
        known = [each for each in ids if each in self._keys]
        places = {number: place for place, number in enumerate(self._names)}
        as_saved = sorted(known, key=self._keys.__getitem__)
        if as_saved != known and as_saved != sorted(known, key=places.__getitem__):
            raise MismatchError(
                "has no names, and the model's layers are in another order than the file's "
                f"({listed([self._names[each] for each in as_saved], 4)})"
            )

    def _checked(self, entry: Mapping[str, Any], parameter: Tensor, number: Any) -> Any:
        name, plan = self._names.get(id(parameter), f"parameter {number}"), self._plan
        key = self._keys.get(id(parameter), (0, ""))[1]
        if entry and key and plan.pairing.state[key] is not plan.weights.state.get(key):
            raise MismatchError(f"is for {name!r} as it was before it was transformed")
        for field in _SHAPED_LIKE_THE_PARAMETER.intersection(entry):
            value = entry[field]
            if isinstance(value, Tensor) and value.dim() and not shapes_agree(value, parameter):
                raise MismatchError(
                    f"has {field} of shape {tuple(value.shape)} for {name!r}, "
                    f"whose shape is {tuple(parameter.shape)}"
                )
        return entry

    def _unflattened(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        """From `state.NAME.FIELD` and `param_groups.NAME.SETTING`, which record no groups."""
        parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
        for key, value in flat.items():
            part, _, rest = key.partition(".")
            name, _, field = rest.rpartition(".")
            parts[part].setdefault(name, {})[field] = value
        settings = parts["param_groups"]
        if nested := parts["state"].keys() - settings.keys():
            raise MismatchError(f"is flattened from nested state, such as {listed(nested, 1)}")
        if len(settings) != sum(map(len, self._groups)):
            raise MismatchError(f"has {len(settings)} parameters, unlike the optimizer's groups")
        owners, groups = {self._parameter(name): name for name in settings}, []
        for held in self._groups:
            names = [owners[id(each)] for each in held.values() if id(each) in owners]
            if len({repr(settings[name]) for name in names}) != 1:
                raise MismatchError(f"has {listed(names, 3) or 'these parameters'} in other groups")
            groups.append({**settings[names[0]], "params": names, "param_names": names})
        return {"state": parts["state"], "param_groups": groups}


def _label(saved_id: Any) -> str:
    """Ids may be numbers, names or, in a whole pickled optimizer, the parameters themselves."""
    return str(saved_id) if isinstance(saved_id, str | int) else f"at {id(saved_id)}"
