"""The user's own edits to a checkpoint: `rename` and `transform`."""

from collections.abc import Callable, Mapping

from torch import Tensor

from pyhookext.checkpoints.errors import MismatchError
from pyhookext.checkpoints.matching.candidates import Weights
from pyhookext.checkpoints.matching.keys import ancestors, below
from pyhookext.checkpoints.matching.pairing import Pairing
from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.text import listed
from pyhookext.torch_internals.serialization import writes_to
from pyhookext.wrappers import join

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
Transform = Callable[[str, Tensor], Tensor | Mapping[str, Tensor] | None]


def renamed(weights: Weights, rename: Rename) -> dict[str, str]:
    """The name of each key that `rename` does not drop."""
    if rename is None:
        return {key: key for key in weights.state}
    if isinstance(rename, Mapping):
        if not all(isinstance(k, str) and isinstance(v, str | None) for k, v in rename.items()):
            raise InvalidTypeError(
                f"Expected rename to map prefixes to prefixes or None, but found {rename!r}."
            )
        table = {old.strip("."): new and new.strip(".") for old, new in rename.items()}
        results = {key: _by_prefix(table, name, key) for key, name in weights.names.items()}
    elif callable(rename):
        results = {key: rename(name) for key, name in weights.names.items()}
    else:
        raise InvalidTypeError(
            f"Expected rename to be a dict or a function, but found {type_name(rename)}."
        )
    for key, name in results.items():
        if not isinstance(name, str | None):
            raise InvalidTypeError(
                f"Expected rename to return a key or None, but found {type_name(name)} for {key!r}."
            )
    return {key: name for key, name in results.items() if name is not None}


def _by_prefix(table: Mapping[str, str | None], name: str, key: str) -> str | None:
    """The longest prefix wins. It may be spelled with the file's wrappers, or without."""
    hits = [(text, at) for text in (name, key) for at in (text, *ancestors(text)) if at in table]
    if not hits:
        return name
    text, prefix = min(hits, key=lambda hit: len(hit[0]) - len(hit[1]))
    return None if (new := table[prefix]) is None else join(new, below(text, prefix))


def unused(weights: Weights, rename: Rename, names: Mapping[str, str]) -> list[str]:
    """A note on what in `rename` matched nothing."""
    if not isinstance(rename, Mapping):
        return ["rename changed no key."] if rename is not None and names == weights.names else []
    paths = {at for pair in weights.names.items() for key in pair for at in (key, *ancestors(key))}
    idle = [old for old in rename if old.strip(".") not in paths]
    how = "It takes whole segments from the start of a key; for patterns, pass a function."
    return [f"No key starts with rename's {listed(idle)}. {how}"] if idle else []


def transformed(
    fit: Pairing, names: Mapping[str, str], transform: Transform, dropped: list[str]
) -> Pairing:
    """The parts of a split tensor have their names for keys."""
    new_state, new_names = {}, {}
    for key, name in names.items():
        is_tensor = isinstance(old := fit.state[key], Tensor)
        writes = writes_to(old)
        result = transform(name, old) if is_tensor else {name: old}
        parts = result if isinstance(result, Mapping) else {} if result is None else {name: result}
        if not parts:
            dropped.append(key)
        for part, value in parts.items():
            if is_tensor and not (isinstance(part, str) and isinstance(value, Tensor)):
                raise InvalidTypeError(
                    "Expected transform to return a tensor, None or a dict of keys and tensors, "
                    f"but found {type_name(value)} under {part!r}."
                )
            if (label := key if len(parts) == 1 else part) in new_state:
                raise MismatchError(f"Expected each key once, but transform gives {label!r} twice.")
            # A tensor that was changed in place must not pass for the file's own.
            new_state[label] = value if writes_to(old) == writes else value.detach()
            new_names[label] = part
    return Pairing(new_state, new_names, fit.target)
