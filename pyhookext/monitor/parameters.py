"""Finds a model's parameters, however the model has changed or been sharded since."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyhookext import torch_internals
from pyhookext.ranks import rank_and_count
from pyhookext.torch_internals import sharding, training
from pyhookext.wrappers import join, named_layers, unwrap

PARAMETER_ATS = ("param", "param_grad", "param_grad_unclipped", "param_update")


class Parameter(NamedTuple):
    name: str
    # Its place among the parameter slots of all modules.
    slot: int
    # Ranks with the same `part` hold the same values.
    part: tuple[int, ...] = ()
    # Where FSDP1 keeps it inside a flat parameter.
    elements: slice | None = None
    # Whether other ranks may hold the same part under another `part`.
    unsure: bool = False


class Found(NamedTuple):
    """A model's parameters at one moment. `listing` stays the same object until they change."""

    listing: list[Parameter]
    # What the optimizer has: under FSDP1, possibly the flat parameter around it.
    holders: list[Tensor]
    flat: bool

    def values(self) -> list[Any]:
        return self._cut(self.holders)

    def gradients(self) -> list[Any]:
        return self._cut([each.grad for each in self.holders])

    def _cut(self, tensors: list[Any]) -> list[Any]:
        if not self.flat:
            return tensors
        pairs = zip(self.listing, tensors, strict=True)
        return [x if x is None or p.elements is None else x.detach()[p.elements] for p, x in pairs]


class Parameters:
    """Refers to the model only weakly, and never reads a module's attributes, which may compute."""

    def __init__(
        self, model: nn.Module | None, layers: Iterable[str] = ("",), copied: bool = True
    ) -> None:
        """Those inside the named `layers`. Unless it is `copied`, a pickle leaves the model out."""
        self._layers, self._copied = list(layers), copied
        # The wrappers tell how it is sharded, but may be dropped while the model lives on.
        self._models = [] if model is None else [weakref.ref(model), weakref.ref(unwrap(model))]
        self._modules: list[weakref.ref[nn.Module]] = []
        self._structure: list[Any] | None = None
        self._found = Found([], [], False)
        self._slots: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameters, (None, self._layers), (self.model if self._copied else None,)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if isinstance(owners := state[-1], dict):
            # Version 0.1.0 pickled each parameter's module by name, and not the model.
            self._stand_in = _holding({key.rpartition(".")[0]: x[0] for key, x in owners.items()})
            Parameters.__init__(self, self._stand_in)
        else:
            self._models = [weakref.ref(each) for each in state if isinstance(each, nn.Module)]

    @property
    def model(self) -> nn.Module | None:
        return next((model for each in self._models if (model := each()) is not None), None)

    def names(self) -> list[str]:
        """Of the model as it is now, which may yet be sharded before its first step."""
        return [each.name for each in self._list()[1]]

    def find(self) -> Found:
        modules: list[Any] = list(map(weakref.ref.__call__, self._modules))
        tensors, structure = training.slots(modules) if None not in modules else ([], [None])
        if structure != self._structure:
            modules, listing = self._list()
            tensors, self._structure = training.slots(modules)
            self._modules = list(map(weakref.ref, modules))
            self._slots = [each.slot for each in listing]
            self._found = Found(listing, [], any(each.elements for each in listing))
        return self._found._replace(holders=list(map(tensors.__getitem__, self._slots)))

    def _list(self) -> tuple[list[nn.Module], list[Parameter]]:
        if (model := self.model) is None:
            return [], []
        named = dict(named_layers(model))
        inside = {id(x) for name in self._layers if name in named for x in named[name].modules()}
        names = {id(module): name for name, module in reversed(named.items())}
        starts = {
            (id(x.module), x.attribute): x.start for x in sharding.wrappers_flat_pieces(model)
        }
        modules = list(unwrap(model).modules())
        slots = [(x, *each) for x in modules for each in training.own_parameters(x).items()]
        found: dict[Any, Parameter] = {}
        for slot, (module, attribute, tensor) in enumerate(slots):
            pieces = list(sharding.flat_pieces(tensor))
            for piece in (each for each in pieces if id(each.module) in inside):
                name = join(names[id(piece.module)], piece.attribute)
                found[name] = Parameter(name, slot, (piece.start,), piece.elements)
            if tensor is None or pieces or id(module) not in inside or id(module) not in names:
                continue
            parameter = Parameter(join(names[id(module)], attribute), slot)
            if (start := starts.get((id(module), attribute))) is not None:
                parameter = parameter._replace(part=(start,))
            elif sharding.is_flattened(tensor):
                parameter = parameter._replace(part=(rank_and_count()[0],), unsure=True)
            elif part := sharding.dtensor_part(tensor):
                # Without the mesh's first rank: other meshes hold copies.
                parameter = parameter._replace(part=part[1:])
            found.setdefault(id(tensor), parameter)
        return modules, list(found.values())


def _holding(modules: dict[str, nn.Module]) -> nn.Module:
    """A model that has `modules` under their names."""
    if "" in modules:
        return modules[""]
    below: dict[str, dict[str, nn.Module]] = {}
    for name, module in modules.items():
        first, _, rest = name.partition(".")
        below.setdefault(first, {})[rest] = module
    model = nn.Module()
    for name, inside in below.items():
        model.add_module(name, _holding(inside))
    return model


def has_values(tensor: Tensor) -> bool:
    lazy = torch.nn.parameter.is_lazy(tensor)
    return not (lazy or tensor.is_meta or torch_internals.is_fake(tensor))
