"""`remap_on_load`: for code that calls `load_state_dict` itself."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pyhookext.checkpoints.matching.candidates import Candidates
from pyhookext.checkpoints.matching.editing import Rename, unused
from pyhookext.checkpoints.matching.plan import Plan
from pyhookext.checkpoints.matching.target import Target
from pyhookext.checkpoints.report import refusal
from pyhookext.errors import notify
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
                raise refusal(plan, plan.missing, plan.unexpected)
            state_dict = plan.state_dict(plan.unexpected)
        return type(self._model).load_state_dict(self._model, state_dict, *args, **kwargs)

    def _plan(self, state: Mapping[str, Any]) -> Plan:
        plan = Plan(Candidates.of_dict(state), None, Target(self._model), self._rename)
        # There is no report to carry it.
        for note in unused(plan.weights, self._rename, plan.pairing.names):
            notify(note)
        return plan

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
