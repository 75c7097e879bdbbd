"""Finding the weights among everything else that a file holds."""

import dataclasses
import functools
import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import ChoiceError, FormatError
from pyhookext.checkpoints.formats.contents import MARK, check_mark
from pyhookext.checkpoints.keys import below, leaf, renamed_state, without_wrappers
from pyhookext.checkpoints.modules import Flattener, is_module, is_scripted
from pyhookext.checkpoints.placeholders import Placeholder, attributes, kind_of
from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.text import listed
from pyhookext.torch_internals.serialization import EXTRA_STATE, METADATA
from pyhookext.wrappers import join

Key = str | int | Sequence[str | int] | None
Steps = tuple[Any, ...]

_USUAL_WORDS = {"state", "dict", "statedict", "sd", "model", "module", "net", "network"}
_USUAL_WORDS |= {"params", "weights"}
_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_CONTAINERS = (Mapping, list, tuple, Placeholder)


class Rank(NamedTuple):
    """The lowest is the default."""

    foreign: bool
    doubtful: bool
    averaged: bool
    unusual: bool


@dataclasses.dataclass(eq=False)
class Weights:
    """One set of weights, with its keys as the file has them."""

    steps: Steps
    state: dict[str, Any]
    metadata: dict[str, Any] | None = None
    origin: Literal["dict", "module", "torchscript"] = "dict"
    real_children: Collection[str] = ()
    # What `save_checkpoint` noted.
    mark: dict[str, Any] | None = None

    @property
    def key(self) -> str:
        return key_text(self.steps)

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """Each key without wrapper segments."""
        if self.mark is not None:
            return {key: key for key in self.state}
        return without_wrappers(self.state, self.real_children)

    @functools.cached_property
    def rank(self) -> Rank:
        words = set(re.findall(r"[a-z]+", self.key.lower()))
        usual = bool(words) and words <= _USUAL_WORDS | _AVERAGE_WORDS
        named_like_weights = any(
            ("." in key or key in ("weight", "bias")) and isinstance(value, Tensor) and value.dim()
            for key, value in self.state.items()
        )
        doubtful = not (usual or named_like_weights or self.origin != "dict" or self.mark)
        # Whatever extras `save_checkpoint` was given, this is the model that it saved.
        ours = self.mark is not None and self.steps == ("model",)
        return Rank(
            not ours, doubtful, bool(words & _AVERAGE_WORDS), bool(self.steps) and not usual
        )

    def part(self, prefix: str) -> "Weights | None":
        """The weights under a prefix, without it."""
        inside = {k: below(n, prefix) for k, n in self.names.items() if n.startswith(f"{prefix}.")}
        if not inside:
            return None
        state = renamed_state(self.state, self.metadata, inside)
        return Weights((*self.steps, prefix), state, vars(state).get(METADATA), self.origin)


def key_text(steps: Steps) -> str:
    return ".".join(str(step) if isinstance(step, str | int) else "?" for step in steps)


def branches(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Placeholder):
        return attributes(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    return node if isinstance(node, Mapping) else {}


class Survey:
    """The sets of weights in a file, the likeliest first, and its optimizers' states."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.optimizers: dict[Steps, Mapping[str, Any]] = {}
        self._flattener = Flattener()
        self._sharded = False
        found = self._search()
        if not found:
            raise FormatError(self._nothing_found())
        self.weights = sorted(found, key=lambda each: (each.rank, -len(each.state)))

    def choose(self, key: Key) -> Weights:
        if key is None:
            return self.weights[0]
        if not isinstance(key, str | int | Sequence):
            raise InvalidTypeError(
                f"Expected key to be a string such as 'state_dict', but found {type_name(key)}."
            )
        text = key_text((key,) if isinstance(key, str | int) else tuple(key))
        for weights in self.weights:
            if weights.key == text:
                return weights
        for weights in self.weights:
            inside = text.startswith(f"{weights.key}.")
            if part := weights.part(below(text, weights.key) if inside else text.rstrip(".")):
                return part
        raise ChoiceError(
            f"Expected weights under the key {text!r}, but found none. The checkpoint has weights "
            f"under {listed([each.key for each in self.weights])}. Pass one of those, or no key."
        )

    def alternatives(self, chosen: Weights) -> list[Weights]:
        others = (each for each in self.weights if each is not chosen)
        return [each for each in others if chosen.rank.doubtful or not each.rank.doubtful]

    def rest(self, *taken: Weights | Steps) -> dict[Any, Any]:
        """The file's contents without the given weights and places."""
        if is_module(self.root):
            return {}
        places: dict[Any, Any] = {}
        for each in taken:
            if not isinstance(each, Weights):
                leaves = [each]
            elif each.origin == "dict":
                leaves = [(*each.steps, key) for key in each.state]
            else:
                leaves = [each.steps]
            for steps in leaves:
                if not steps:
                    return {}
                node = places
                for step in steps[:-1]:
                    node = node.setdefault(step, {})
                node.setdefault(steps[-1], {})[_TAKEN] = True
        return _without(self.root, places)

    def _search(self) -> list[Weights]:
        found: list[Weights] = []
        seen: dict[int, Weights | None] = {}
        pending: deque[tuple[Steps, Any]] = deque([((), self.root)])
        keys = 0
        while pending:
            steps, node = pending.popleft()
            limits.check(len(steps), limits.NESTING, "levels of nesting")
            if id(node) not in seen:
                seen[id(node)] = weights = self._weights_at(steps, node)
                if not is_module(node) and steps not in self.optimizers:
                    pending += (
                        ((*steps, step), child)
                        for step, child in branches(node).items()
                        if isinstance(child, _CONTAINERS)
                        and not (weights and step in weights.state)
                    )
            if weights := seen[id(node)]:
                found.append(dataclasses.replace(weights, steps=steps))
                keys += len(weights.state)
                limits.check(keys, limits.KEYS_IN_AN_INDEX, "keys")
        return found

    def _weights_at(self, steps: Steps, node: Any) -> Weights | None:
        if is_module(node):
            state, real = self._flattener.flatten(node)
            origin: Any = "torchscript" if is_scripted(node) else "module"
            return Weights(steps, state, None, origin, real) if state else None
        if not isinstance(node, Mapping | Placeholder):
            return None
        if isinstance(branches(node).get("param_groups"), list):
            self.optimizers[steps] = branches(node)
            return None
        if isinstance(node, Placeholder):
            self._sharded |= node.type_name.endswith((".DTensor", ".ShardedTensor"))
            return None
        extras = getattr(node, "__dict__", {})
        if MARK in extras:
            check_mark(extras[MARK])
            state = dict(node)
        else:
            state = {key: value for key, value in node.items() if _is_entry(key, value)}
            telling = (isinstance(v, Tensor) or leaf(k) == EXTRA_STATE for k, v in state.items())
            if not any(telling):
                return None
        limits.check(max(map(len, state), default=0), limits.KEY_LENGTH, "characters in a key")
        return Weights(steps, state, _checked(extras.get(METADATA)), mark=extras.get(MARK))

    def _nothing_found(self) -> str:
        if self._sharded:
            return (
                "It holds one rank's shards (DTensor or ShardedTensor), not whole weights. Save "
                "with hx.save_checkpoint or torch.distributed.checkpoint, on every rank."
            )
        what = kind_of(self.root)
        if self.optimizers:
            what = "only an optimizer's state"
        elif isinstance(self.root, Mapping):
            keys = [key_text((key,)) for key in self.root]
            what = f"no tensors under the keys {listed(keys)}" if keys else "an empty dict"
        elif is_scripted(self.root):
            what = "TorchScript without weights, as torch.jit.freeze leaves it"
        return (
            f"Expected weights (a dict of tensors, or a model), but found {what}. "
            "Check that this is the right file."
        )


_TAKEN = object()


def _without(node: Any, places: dict[Any, Any]) -> dict[Any, Any]:
    left = {}
    for step, child in branches(node).items():
        if step not in places:
            left[step] = child
        elif _TAKEN not in places[step] and (inner := _without(child, places[step])):
            left[step] = inner
    return left


def _is_entry(key: object, value: object) -> bool:
    if not isinstance(key, str):
        return False
    if isinstance(value, Tensor) or leaf(key) == EXTRA_STATE:
        return True
    # Quantized modules keep tuples and dtypes among their weights.
    return "." in key and not isinstance(value, Mapping) and not is_module(value)


def _checked(metadata: object) -> dict[str, Any] | None:
    if not isinstance(metadata, Mapping):
        return None
    return {k: v for k, v in metadata.items() if isinstance(k, str) and isinstance(v, Mapping)}


def together(parts: Sequence[Weights]) -> Weights:
    """Siblings such as `encoder` and `decoder`, as the weights of a model that holds both."""
    named = {key_text(part.steps[-1:]): part for part in parts}
    state = {join(at, k): v for at, part in named.items() for k, v in part.state.items()}
    metadata = {
        join(at, path): v for at, part in named.items() for path, v in (part.metadata or {}).items()
    }
    return Weights(parts[0].steps[:-1], state, metadata or None)
