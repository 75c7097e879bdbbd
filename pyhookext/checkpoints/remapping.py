"""`remap_on_load`: for code that calls `load_state_dict` itself."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pyhookext.checkpoints.formats.single import blaming
from pyhookext.checkpoints.matching import Rename
from pyhookext.checkpoints.planning import Plan, Target, choose
from pyhookext.checkpoints.report import refusal
from pyhookext.checkpoints.weights import Survey
from pyhookext.wrappers import unwrap


class Remapping:
    """The handle. `remove()`, or the end of a `with` block, restores plain loading."""

    def __init__(self, model: nn.Module, rename: Rename) -> None:
        self._model, self._rename = model, rename
        # A hook cannot rename `_metadata`, which torch has read by the time that hooks run.
        # Written to the instance's dict, because a compiled model passes assignments inwards.
        vars(model)["load_state_dict"] = self
        self._hook = model.register_load_state_dict_pre_hook(self._through_a_parent)

    def remove(self) -> None:
        self._hook.remove()
        if vars(self._model).get("load_state_dict") is self:
            del vars(self._model)["load_state_dict"]

    def __enter__(self) -> "Remapping":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __call__(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, Mapping) and state_dict:
            plan = self._plan(state_dict)
            if not plan.pairs and not plan.target.adapting:
                raise refusal(plan.missing, plan.unexpected, {}, plan.notes, matched=False)
            state_dict = plan.state_dict(plan.unexpected)
        return type(self._model).load_state_dict(self._model, state_dict, *args, **kwargs)

    def _plan(self, state: Mapping[str, Any]) -> Plan:
        with blaming("the state dict"):
            survey = Survey(state)
        target = Target(self._model)
        return Plan(*choose(survey, None, target, self._rename), target)

    def _through_a_parent(self, _: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
        ours = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        if prefix and any(isinstance(value, Tensor) for value in ours.values()):
            plan = self._plan(ours)
            for key in ours:
                del state[prefix + key]
            state.update({prefix + k: v for k, v in plan.state_dict(plan.unexpected).items()})


def remap_on_load(model: nn.Module, *, rename: Rename = None) -> Remapping:
    """From now on a plain `model.load_state_dict(...)` matches keys as `load_checkpoint` does.

    handle = hx.remap_on_load(model)
    trainer.resume()        # code that you cannot change
    handle.remove()
    """
    unwrap(model)
    if isinstance(earlier := vars(model).get("load_state_dict"), Remapping):
        earlier.remove()
    return Remapping(model, rename)
