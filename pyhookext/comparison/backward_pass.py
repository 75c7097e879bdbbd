"""One backward pass of a model, which shows each gradient and lets it be overwritten."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from pyhookext.comparison.model_runner import ModelRunner, Results, Visit
from pyhookext.comparison.parameter_pairs import parameters_of
from pyhookext.comparison.trace import Key, Value
from pyhookext.errors import InvalidValueError
from pyhookext.torch_internals import version, view_base
from pyhookext.torch_internals.modes import without_modes

# All that reaches a tensor which is first seen as an input. `grad_input` is one module's share.
TOTAL = "total_grad_input"


def total_gradient(key: Key) -> Key:
    return key._replace(at=TOTAL if key.at == "input" else "grad_output")


def own_gradient(key: Key) -> Key:
    return key._replace(at="grad_input")


class BackwardPass:
    """`see` gets each of the `wanted` gradients, and may return one to take its place."""

    def __init__(
        self,
        runner: ModelRunner,
        wanted: Collection[Key],
        seeds: Mapping[Key, Tensor],
        see: Callable[[Key, Tensor], Tensor | None],
    ) -> None:
        self._subject, self._wanted, self._seeds, self._see = runner, wanted, seeds, see
        # The gradients that could have come, and those that did.
        self.awaited: set[Key] = set()
        self.arrived: set[Key] = set()
        # The float values that autograd does not follow.
        self.untracked: set[Key] = set()
        self._views: list[tuple[Key, Tensor, int]] = []
        self._hooks = contextlib.ExitStack()

    def after(self, first: Visit) -> Visit:
        def visit(key: Key, tensor: Tensor, value: Value | None) -> Tensor | None:
            substitute = first(key, tensor, value)
            tensor = tensor if substitute is None else substitute
            if not tensor.requires_grad:
                self.untracked.update([key] * tensor.is_floating_point())
                return substitute
            self._await(total_gradient(key), tensor)
            if key.at == "input" and own_gradient(key) in self._wanted:
                self._await(own_gradient(key), substitute := tensor.view_as(tensor))
            return substitute

        return visit

    def __call__(self, results: Results) -> None:
        with self._hooks:
            with without_modes():
                # An op that writes to a view takes the view's hooks out of the graph.
                self.awaited -= {key for key, x, old in self._views if version(x) != old}
                self._views.clear()
                for key, parameter in parameters_of(self._subject).items():
                    if parameter.requires_grad:
                        self._await(key, parameter)
                    if parameter.requires_grad and parameter.is_leaf:
                        self._hooks.enter_context(
                            parameter.register_post_accumulate_grad_hook(_free)
                        )
                ends = {x: y for x, y in results.items() if x in self._seeds and y.requires_grad}
                outputs = [torch.view_as_real(x) if x.is_complex() else x for x in ends.values()]
                seeds = [self._seeds[key].to(x) for key, x in zip(ends, outputs, strict=True)]
            if not ends:
                raise InvalidValueError(
                    f"backward=True, but nothing that the {self._subject.role} returns has a "
                    "gradient. Check it for no_grad(), detach() and frozen or quantised weights."
                )
            torch.autograd.backward(outputs, seeds)

    def _await(self, key: Key, tensor: Tensor) -> None:
        if key in self._wanted:
            self.awaited.add(key)
            self._hooks.enter_context(tensor.register_hook(functools.partial(self._arrive, key)))
            if view_base(tensor) is not None:
                self._views.append((key, tensor, version(tensor)))

    def _arrive(self, key: Key, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or key not in self.awaited:
            return None
        self.arrived.add(key)
        with without_modes():
            return self._see(key, gradient)


def _free(parameter: Tensor) -> None:
    parameter.grad = None
