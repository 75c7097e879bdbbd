"""Seeing through DataParallel, DDP, FSDP, torch.compile and checkpoint wrappers."""

from collections.abc import Iterator

from torch import nn

from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.torch_internals import WRAPPED_ATTRIBUTES, children


def wrapped_attribute(module: nn.Module) -> str | None:
    """The name of the child that `module` merely wraps, if it is a wrapper."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    own = children(module)
    return next((name for name in WRAPPED_ATTRIBUTES if name in own), None)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any stack of wrappers. Wrappers deeper inside it stay as they are."""
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(
            f"Expected a torch.nn.Module, but found {type_name(model)}. Pass the model itself."
        )
    while attribute := wrapped_attribute(model):
        model = children(model)[attribute]
    return model


def named_layers(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under every name it has, as if no wrapper were there. The model is `""`."""
    model = unwrap(model)
    yield name, model
    for child_name, child in children(model).items():
        yield from named_layers(child, f"{name}.{child_name}" if name else child_name)
