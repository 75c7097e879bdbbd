"""Editing dotted keys, always by whole segments."""

import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pyhookext.checkpoints.errors import MismatchError
from pyhookext.text import listed
from pyhookext.torch_internals import WRAPPED_ATTRIBUTES
from pyhookext.torch_internals.serialization import ASSIGN, HIDDEN_ATTRIBUTES, METADATA
from pyhookext.wrappers import join

# DataParallel's segment, which is also a name that people give to real children.
MODULE = "module"
WRAPPERS = (MODULE, *WRAPPED_ATTRIBUTES)
# PEFT keeps the layer that it adapts under `base_layer`.
_SKIPPED = (*WRAPPERS, "base_layer")

_SKIPPED_WITH_DOTS = tuple(f".{segment}." for segment in _SKIPPED)
_WEIGHT_NORM = re.compile(r"\.parametrizations\.([^.]+)\.original([01])$")
_DEFAULT_ADAPTER = re.compile(r"(\.lora_\w+)\.default(?=\.|$)")


def canonical(key: str) -> str:
    """The one spelling that a key has under any wrappers, and either kind of weight norm."""
    text = f".{key}"
    for segment in _SKIPPED_WITH_DOTS:
        while segment in text:
            text = text.replace(segment, ".")
    if "original" in text:
        text = _WEIGHT_NORM.sub(lambda found: f".{found[1]}_{'gv'[int(found[2])]}", text)
    if "lora_" in text:
        text = _DEFAULT_ADAPTER.sub(r"\1", text)
    return key if len(text) > len(key) else text[1:]


def parent(key: str) -> str:
    return key.rpartition(".")[0]


def leaf(key: str) -> str:
    return key.rpartition(".")[2]


def ancestors(key: str) -> Iterator[str]:
    """The paths above `key`, from the nearest to `""`."""
    while key:
        key = parent(key)
        yield key


def below(key: str, path: str) -> str:
    return key[len(path) + 1 :] if path else key


def without_wrappers(keys: Collection[str], real: Collection[str] = ()) -> dict[str, str]:
    """Each key without its wrapper segments, where no model can tell which those are.

    DataParallel holds nothing but its `module`. So one that has siblings is a real child, as are
    the paths in `real`.
    """
    owners = {parent(key) for key in keys}
    paths = {path for owner in owners for path in (owner, *ancestors(owner)) if path}
    has_others = owners | {parent(path) for path in paths if leaf(path) != MODULE}
    names = {"": ""}
    for path in sorted(paths, key=len):
        above, _, segment = path.rpartition(".")
        is_real = segment == MODULE and (above in has_others or path in real)
        names[path] = (
            names[above] if segment in WRAPPERS and not is_real else join(names[above], segment)
        )
    return {key: join(names[parent(key)], leaf(key)) if parent(key) else key for key in keys}


def refuse_collisions(pairs: Mapping[str, str]) -> None:
    if len(set(pairs.values())) == len(pairs):
        return
    names = [name for name, count in Counter(pairs.values()).most_common(4) if count > 1]
    clashes = (f"{listed([k for k in pairs if pairs[k] == x])} all become {x!r}" for x in names)
    raise MismatchError(
        f"Expected one key for each name, but {'; '.join(clashes)}. "
        "Drop or rename all but one with load_checkpoint's rename=, in which None drops."
    )


def visible(path: str) -> str:
    """A module's path as keys spell it: some wrappers leave their own segment out."""
    return ".".join(segment for segment in path.split(".") if segment not in HIDDEN_ATTRIBUTES)


def moved_modules(pairs: Mapping[str, str]) -> dict[str, str]:
    """Where each module went, given where its keys went."""
    moves: dict[str, str] = {}
    # Above a renamed module the path is a guess, so what other keys show comes first.
    guesses: dict[str, str] = {}
    for key, name in pairs.items():
        old, new, found = visible(_owner(key)), _owner(name), moves
        while old not in found:
            found[old] = new
            while leaf(old) != leaf(new) and leaf(new) in _SKIPPED:
                new = parent(new)
            while leaf(old) != leaf(new) and leaf(old) in _SKIPPED:
                found.setdefault(old := parent(old), new)
            if old and new:
                found = found if leaf(old) == leaf(new) else guesses
                old, new = parent(old), parent(new)
    taken = set(moves.values())
    return {old: new for old, new in guesses.items() if new not in taken} | moves


def _owner(key: str) -> str:
    return parent(_WEIGHT_NORM.sub(".weight", f".{key}"))[1:]


def moved_metadata(metadata: Mapping[str, Any], moves: Mapping[str, str]) -> dict[str, Any]:
    """The modules' versions under their new paths. Of a wrapper and its model, the model's wins."""
    moves, moved = dict(moves), {}
    for path in sorted(metadata, key=len):
        old = visible(path)
        if old not in moves and parent(old) in moves:
            # A module with no keys of its own.
            moves[old] = join(moves[parent(old)], "" if leaf(old) in WRAPPERS else leaf(old))
        if old in moves:
            moved[moves[old]] = {k: v for k, v in metadata[path].items() if k != ASSIGN}
    return moved


def renamed_state(
    state: Mapping[str, Any], metadata: Mapping[str, Any] | None, names: Mapping[str, str]
) -> "OrderedDict[str, Any]":
    refuse_collisions(names)
    renamed = OrderedDict((name, state[key]) for key, name in names.items())
    if metadata is not None:
        vars(renamed)[METADATA] = OrderedDict(moved_metadata(metadata, moved_modules(names)))
    return renamed
