"""Records parameters, their gradients and their updates at a step's boundary."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext import torch_internals
from pyhookext.hooks.selection import Named
from pyhookext.hooks.sink import UnobservableError
from pyhookext.monitor.recorder import Recorder

PARAMETER_ATS = ("param", "param_grad", "param_update")


def owners(named: Named, chosen: Named | None) -> dict[str, tuple[nn.Module, str]]:
    """The module and attribute of each parameter inside `chosen`. A tied one is listed once."""
    inside = {id(x) for top in (chosen or {"": named[""]}).values() for x in top.modules()}
    found: dict[int, tuple[str, tuple[nn.Module, str]]] = {}
    for name, module in named.items():
        for attribute, tensor in module.named_parameters(recurse=False):
            if id(module) in inside:
                found.setdefault(
                    id(tensor), (f"{name}.{attribute}".lstrip("."), (module, attribute))
                )
    return dict(found.values())


class Parameters:
    """Looks each one up when it is needed, because FSDP2 and `to_empty` replace them."""

    def __init__(self, recorder: Recorder, owned: dict[str, tuple[nn.Module, str]]) -> None:
        self.__setstate__((recorder, owned))

    def __getstate__(self) -> tuple[Any, ...]:
        alive = {name: (module(), attribute) for name, (module, attribute) in self._owners.items()}
        return self._recorder, {name: each for name, each in alive.items() if each[0] is not None}

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._recorder: Recorder = state[0]
        self._owners: dict[str, tuple[weakref.ref[nn.Module], str]] = {
            name: (weakref.ref(module), attribute) for name, (module, attribute) in state[1].items()
        }
        self._before: dict[str, Tensor] = {}

    def record_values(self) -> None:
        for name, parameter in self._current("param"):
            self._add(name, "param", parameter.detach())

    def record_gradients(self, loss_scale: Tensor | None, excused: bool) -> None:
        for name, parameter in self._current("param_grad"):
            if parameter.grad is not None:
                self._add(name, "param_grad", parameter.grad, loss_scale, excused)

    def begin_update(self) -> None:
        """Copies the trainable parameters, for as long as the update takes."""
        self._before = {
            name: parameter.detach().clone()
            for name, parameter in self._current("param_update")
            if parameter.requires_grad
        }

    def record_update(self) -> None:
        before, self._before = self._before, {}
        for name, parameter in self._current("param_update"):
            old = before.pop(name, None)
            if old is not None and _layout(old) == _layout(parameter):
                self._add(name, "param_update", parameter.detach() - old)

    def cancel_update(self) -> None:
        self._before = {}

    def _current(self, at: str) -> Iterator[tuple[str, Tensor]]:
        if at not in self._recorder.sites.ats:
            return
        for name, (module, attribute) in self._owners.items():
            parameter = getattr(module(), attribute, None)
            if isinstance(parameter, Tensor) and _has_values(parameter):
                yield name, parameter

    def _add(
        self, name: str, at: str, tensor: Tensor, scale: Tensor | None = None, excused: bool = False
    ) -> None:
        try:
            self._recorder.add((name, at), tensor, scale, excused=excused)
        except UnobservableError as error:
            self._recorder.sites.skip((name, at), str(error))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return hasattr(tensor, "placements"), tensor.shape, tensor.dtype, tensor.device


def _has_values(parameter: Tensor) -> bool:
    lazy = torch.nn.parameter.is_lazy(parameter)
    return not (lazy or parameter.is_meta or torch_internals.is_fake(parameter))
