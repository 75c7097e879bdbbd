"""Dropout and normalisation that are in eval mode while their part of the model is trained."""

import weakref
from typing import Any

from torch import Tensor, nn

from pyhookext.errors import type_name
from pyhookext.monitor.audit.conclusions import Conclusions
from pyhookext.monitor.parameters import Found, Parameters
from pyhookext.record.audit import Evidence
from pyhookext.torch_internals.training import own_parameters
from pyhookext.wrappers import named_layers

# Where torch, transformers and timm keep a probability of dropping.
_PROBABILITIES = ("dropout", "attention_dropout", "drop_prob")
# A single step in eval mode may be deliberate, as when a gradient is measured.
_FEWEST_STEPS = 2


class EvalMode:
    def __init__(self, conclusions: Conclusions, parameters: Parameters) -> None:
        self._conclusions, self._parameters = conclusions, parameters
        self._listing: object = None
        self._layers: dict[str, weakref.ref[nn.Module]] = {}
        self._modes: list[bool] = []
        self._found: dict[str, Evidence] = {}
        self._steps = 0

    def follow(self, found: Found) -> None:
        if found.listing is not self._listing and (model := self._parameters.model) is not None:
            self._listing, self._modes = found.listing, []
            self._layers = {
                name: weakref.ref(x) for name, x in named_layers(model) if _depends_on_mode(x)
            }

    def check(self, step: int, weights: list[Tensor], gradients: list[Tensor | None]) -> None:
        modes = [getattr(each(), "training", True) for each in self._layers.values()]
        if modes != self._modes:
            self._modes, self._steps, self._found = modes, 0, {}
            if not all(modes) and (model := self._parameters.model) is not None:
                pairs = zip(weights, gradients, strict=True)
                trained = {id(weight) for weight, each in pairs if each is not None}
                named = dict(named_layers(model))
                self._found = {
                    name: Evidence(step, type=type_name(named[name]))
                    for name in self._layers
                    if name in named and _is_left_in_eval_mode(name, named, trained)
                }
        self._steps += 1
        if self._found and self._steps >= _FEWEST_STEPS:
            self._conclusions.add("eval_mode", self._found)
            self._found = {}


def _depends_on_mode(module: nn.Module) -> bool:
    own: dict[str, Any] = vars(module)
    drops = "Dropout" in type_name(module) or type_name(module) == "StochasticDepth"
    chances = (own.get(each) for each in (("p", *_PROBABILITIES) if drops else _PROBABILITIES))
    return own.get("track_running_stats") is True or any(
        isinstance(each, float) and each > 0 for each in chances
    )


def _is_left_in_eval_mode(name: str, named: dict[str, nn.Module], trained: set[int]) -> bool:
    """A layer that was singled out, or that belongs to frozen weights, is so on purpose."""
    if named[name].training or named[name.rpartition(".")[0]].training:
        return False
    while True:
        held = [
            (module, id(each))
            for module in named[name].modules()
            for each in own_parameters(module).values()
            if each is not None
        ]
        if held or not name:
            return any(key in trained and not module.training for module, key in held)
        name = name.rpartition(".")[0]
