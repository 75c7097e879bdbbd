"""Which module is "the model", and which of its parts are not."""

import gc
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pyhookext.errors import type_name
from pyhookext.hooks.layer_kinds import is_never_called
from pyhookext.torch_internals import children
from pyhookext.torch_internals.interception import has_child_table
from pyhookext.wrappers import named_layers, unwrap

# Parameters, by their ids.
Ids = frozenset[int]
# Models, each with a name.
Found = list[tuple[str, nn.Module]]

_HELPER_CLASS = re.compile(r"(Loss|Criterion|^Metric|^AveragedModel)$")
_HELPER_NAME = re.compile(r"(^|_)(teachers?|ema|criterion)(_|$)", re.IGNORECASE)


def held_by(module: nn.Module) -> Ids:
    # `parameters` is sometimes overridden, to choose what is trained.
    return frozenset(map(id, nn.Module.parameters(module)))


def trained_by(optimizer: Optimizer) -> Ids:
    """Without its frozen parameters, unless all are, as a GAN's are during the other's turn."""
    every = [each for group in optimizer.param_groups for each in group["params"]]
    return frozenset(map(id, [each for each in every if each.requires_grad] or every))


def with_gradients(optimizer: Optimizer) -> Ids:
    groups = optimizer.param_groups
    return frozenset(id(x) for each in groups for x in each["params"] if x.grad is not None)


def contains(outer: nn.Module, inner: nn.Module) -> bool:
    return any(each is inner for each in outer.modules())


def outermost_running(module: nn.Module) -> tuple[nn.Module, bool]:
    """The outermost module that has this one inside and a method running, or else this one.

    The flag says whether that method is `forward`.
    """
    found, forward = module, True
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self":
            owner: Any = frame.f_locals.get("self")
            if owner is found:
                forward |= code.co_name == "forward"
            elif _is_module(owner) and contains(owner, found):
                found, forward = owner, code.co_name == "forward"
        frame = frame.f_back
    return found, forward


def models_in(running: nn.Module, forward: bool, trained: Collection[Ids]) -> Found:
    """The models that a running module stands for. `trained` has an entry for each optimizer."""
    held = held_by(running)
    wanted = Ids().union(*(each for each in trained if each & held))
    if not wanted <= held:
        holders = _holders(_all_modules(), wanted)
        # Without the tensors of a loss, and those that no module holds.
        wanted &= Ids().union(*(held_by(x) for x in holders if not _is_bare_loss(x)))
        if not wanted <= held and (whole := _smallest(holders, wanted)) is not None:
            running, forward = whole, not is_never_called(whole)
    return _split(running, forward, trained)


def models_of(parameters: Ids, trained: Collection[Ids]) -> Found:
    """For when no call can be seen: the outermost modules with a `forward` around these."""
    found: Found = []
    for top in _outermost(_holders(_all_modules(), parameters)):
        if (held_by(top) & parameters).difference(*(held_by(each) for _, each in found)):
            found = [each for each in found if not contains(top, each[1])]
            found += _split(top, not is_never_called(unwrap(top)), trained)
    return found


def called_models(running: nn.Module) -> Found:
    """Where nothing is trained: the model that a running module is part of, unless it is a loss."""
    around = [x for x in _holders(_all_modules(), held_by(running)) if contains(x, running)]
    top = next(iter(_outermost(around)), running)
    return [] if is_helper(top) or is_helper(running) else [_named(top)]


def helpers_in(model: nn.Module, trained: Ids) -> list[str]:
    """The names of the teachers, EMA copies, losses and metrics that no optimizer trains."""
    own = children(unwrap(model))
    trained_parts = [_outline(x) for x in own.values() if children(x) and held_by(x) & trained]
    return [
        name
        for name, module in named_layers(model)
        if name
        and (
            _HELPER_NAME.search(name.rpartition(".")[2])
            or is_helper(module)
            # A numbered one is a frozen block, and not a copy.
            or (name in own and not name[-1].isdigit() and _outline(module) in trained_parts)
        )
        and not held_by(module) & trained
    ]


def _split(root: nn.Module, forward: bool, trained: Collection[Ids]) -> Found:
    """A module that is called is one model. One that only holds things may hold several."""
    if _is_bare_loss(root):
        return []
    inner, held = unwrap(root), held_by(root)
    # A LightningModule's `forward` serves predictions, and DDP calls its other methods through it.
    if forward and not hasattr(type(inner), "training_step"):
        return [_named(root)]
    parts = dict(_called_part(root, own & held) for own in trained if own & held)
    return [_named(root)] if "" in parts or len(parts) < 2 else list(parts.items())


def _called_part(root: nn.Module, parameters: Ids) -> tuple[str, nn.Module]:
    """The outermost network inside that holds these, or else `root`."""
    for name, each in named_layers(root):
        if name and children(each) and not is_never_called(each) and parameters <= held_by(each):
            return name, each
    return "", root


def _named(model: nn.Module) -> tuple[str, nn.Module]:
    return type_name(unwrap(model)), model


def is_helper(module: nn.Module) -> bool:
    """A loss, a metric or an average of weights, by the name of its class."""
    return any(_HELPER_CLASS.search(each.__name__) for each in type(module).__mro__)


def _is_bare_loss(module: nn.Module) -> bool:
    """It may learn a temperature or class centres, but has no model inside."""
    return is_helper(module) and not any(map(held_by, children(module).values()))


def _outline(module: nn.Module) -> tuple[type, list[str]]:
    """What a copy has in common with its original."""
    shapes = [f"{name}{x.size()}" for name, x in module.named_parameters() if not is_lazy(x)]
    return type(module), shapes


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Those that are no child of another, the smallest first."""
    inner = {id(child) for each in modules for child in children(each).values()}
    return sorted((each for each in modules if id(each) not in inner), key=_size)


def _smallest(modules: Iterable[nn.Module], parameters: Ids) -> nn.Module | None:
    holding = (each for each in modules if parameters and parameters <= held_by(each))
    return min(holding, key=_size, default=None)


def _holders(modules: Iterable[nn.Module], parameters: Ids) -> list[nn.Module]:
    return [each for each in modules if held_by(each) & parameters]


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _all_modules() -> Iterator[nn.Module]:
    """A module does not know its parents, and a copied or unpickled one was never constructed."""
    return filter(_is_module, gc.get_objects())


def _is_module(value: object) -> bool:
    # `isinstance` would run the code of lazy proxies. A module may be half constructed.
    return issubclass(type(value), nn.Module) and has_child_table(value)
