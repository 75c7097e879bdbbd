"""Seeing through DataParallel, DDP, FSDP, torch.compile and checkpoint wrappers."""

from collections.abc import Iterable, Iterator

from torch import nn

from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.torch_internals import WRAPPED_ATTRIBUTES, child_table, children


def wrapped_attribute(module: nn.Module) -> str | None:
    """The name of the child that `module` merely wraps, if it is a wrapper."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    own = child_table(module)
    return next((name for name in WRAPPED_ATTRIBUTES if own.get(name) is not None), None)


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
        yield from named_layers(child, join(name, child_name))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def plain_names(model: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """What each of the model's dotted keys would be if no wrapper were there.

    The model decides, so a real child named `module` stays.
    """
    known: dict[str, tuple[str, nn.Module | None]] = {"": ("", model)}

    def follow(path: str) -> tuple[str, nn.Module | None]:
        if path not in known:
            above, _, segment = path.rpartition(".")
            name, module = follow(above)
            own = children(module) if module is not None else {}
            inner = wrapped_attribute(module) if module is not None else None
            # Checkpoint wrappers and FSDP1 leave their own segment out of their keys.
            while inner in WRAPPED_ATTRIBUTES and segment not in own:
                own, inner = children(own[inner]), wrapped_attribute(own[inner])
            known[path] = name if segment == inner else join(name, segment), own.get(segment)
        return known[path]

    split = ((key, *key.rpartition(".")) for key in keys)
    return {key: join(follow(path)[0], leaf) for key, path, _, leaf in split}
