"""Finding the weights among everything else that a file holds."""

import dataclasses
import functools
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import ChoiceError, FormatError, parsing
from pyhookext.checkpoints.formats.destination import MARK, Destination, RawCheckpoint, check_mark
from pyhookext.checkpoints.formats.sources import Source, read_source, source_name
from pyhookext.checkpoints.matching import keys
from pyhookext.checkpoints.matching.pickled_models import Flattener, is_module, is_scripted
from pyhookext.checkpoints.placeholders import Placeholder, attributes, kind_of
from pyhookext.devices.containers import items
from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.text import listed
from pyhookext.torch_internals.serialization import EXTRA_STATE, METADATA
from pyhookext.wrappers import join

Key = str | int | Sequence[str | int] | None
Steps = tuple[Any, ...]

_USUAL_WORDS = {"state", "dict", "statedict", "sd", "model", "module", "net", "network"}
_USUAL_WORDS |= {"params", "weights"}
_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_MOST_OPTIONS = 16
_CONTAINERS = (Mapping, list, tuple, Placeholder)


@dataclasses.dataclass(eq=False)
class Weights:
    """One set of weights, with its keys as the file has them."""

    steps: Steps
    state: dict[str, Any]
    metadata: dict[str, Any] | None = None
    origin: Literal["dict", "siblings", "module", "torchscript"] = "dict"
    real_children: Collection[str] = ()
    # What `save_checkpoint` noted.
    mark: dict[str, Any] | None = None
    keep_wrappers: bool = False

    @property
    def key(self) -> str:
        return key_text(self.steps)

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """Each key without wrapper segments."""
        if self.mark is not None or self.keep_wrappers:
            return {key: key for key in self.state}
        return keys.without_wrappers(self.state, self.real_children)

    @property
    def is_model(self) -> bool:
        return self.origin in ("module", "torchscript")

    @property
    def is_ours(self) -> bool:
        """Whether this is the model that `save_checkpoint` saved beside extras."""
        return self.mark is not None and self.steps == ("model",)

    @functools.cached_property
    def is_doubtful(self) -> bool:
        """Whether these could as well be any tensors, such as a generator's state."""
        return not (names_a_model(self.key) or self.is_model or self.mark) and not any(
            ("." in key or key in ("weight", "bias")) and isinstance(value, Tensor) and value.dim()
            for key, value in self.state.items()
        )

    @property
    def preference(self) -> tuple[bool, ...]:
        """The lowest is the default."""
        is_average = bool(_words(self.key) & _AVERAGE_WORDS)
        is_unusual = bool(self.steps) and not names_a_model(self.key)
        return not self.is_ours, self.is_doubtful, is_average, is_unusual

    def assumed_wrappers(self) -> list[str]:
        """The innermost `module` of each key that lost one, unless a pickled model told."""
        pairs = ((k.split("."), name.split(".")) for k, name in self.names.items() if k != name)
        lost = (old for old, new in pairs if old.count(keys.MODULE) > new.count(keys.MODULE))
        paths = (".".join(old[: len(old) - old[::-1].index(keys.MODULE)]) for old in lost)
        return list(dict.fromkeys(paths)) if self.origin != "module" else []

    def part(self, prefix: str) -> "Weights | None":
        """The weights under a prefix, without it."""
        inside = {
            k: keys.below(n, prefix) for k, n in self.names.items() if n.startswith(f"{prefix}.")
        }
        if not inside:
            return None
        state = keys.renamed_state(self.state, self.metadata, inside)
        steps, metadata = (*self.steps, prefix), vars(state).get(METADATA)
        return Weights(steps, state, metadata, self.origin, keep_wrappers=self.keep_wrappers)


def key_text(steps: Steps) -> str:
    return ".".join(str(step) if isinstance(step, str | int) else "?" for step in steps)


def names_a_model(key: str) -> bool:
    return set() < _words(key) <= _USUAL_WORDS | _AVERAGE_WORDS


def _words(key: str) -> set[str]:
    return set(re.findall(r"[a-z]+", key.lower()))


def _branches(node: Any) -> dict[Any, Any]:
    return attributes(node) if isinstance(node, Placeholder) else dict(items(node))


class Candidates:
    """The sets of weights in a checkpoint, the likeliest first, and its optimizers' states."""

    def __init__(self, raw: RawCheckpoint, name: str, keep_wrappers: bool = False) -> None:
        self.raw = raw
        self.optimizers: dict[Steps, Mapping[str, Any]] = {}
        self._flattener, self._sharded = Flattener(), False
        with parsing(name):
            found = self._search(keep_wrappers)
            if not found:
                raise FormatError(self._nothing_found())
        self.weights = sorted(found, key=lambda each: (each.preference, -len(each.state)))

    @classmethod
    def read(cls, source: Source, to: Destination, keep_wrappers: bool = False) -> "Candidates":
        return cls(read_source(source, to), source_name(source), keep_wrappers)

    @classmethod
    def of_dict(cls, state: Mapping[str, Any]) -> "Candidates":
        return cls(RawCheckpoint("dict", state), "the state dict")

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
            if part := weights.part(keys.below(text, weights.key) if inside else text.rstrip(".")):
                return part
        raise ChoiceError(
            f"Expected weights under the key {text!r}, but found none. The checkpoint has weights "
            f"under {listed([each.key for each in self.weights])}. Pass one of those, or no key."
        )

    def options(self, key: Key) -> list[Weights]:
        """What to match a model against. It may hold siblings such as `encoder` and `decoder`."""
        if key is not None:
            return [self.choose(key)]
        options, families = self.weights[:_MOST_OPTIONS], defaultdict(list)
        for each in filter(lambda each: each.steps, options):
            families[each.steps[:-1]].append((key_text(each.steps[-1:]), each))
        for above, family in families.items():
            if family[1:]:
                state = {join(at, k): v for at, x in family for k, v in x.state.items()}
                meta = {join(at, k): v for at, x in family for k, v in (x.metadata or {}).items()}
                options.append(Weights(above, state, meta or None, "siblings"))
        return options

    def alternatives(self, chosen: Weights) -> list[Weights]:
        others = (each for each in self.weights if each is not chosen)
        return [each for each in others if chosen.is_doubtful or not each.is_doubtful]

    def rest(self, *weights: Weights, places: Iterable[Steps] = ()) -> dict[Any, Any]:
        """What the checkpoint holds besides the given weights and places."""
        # For each place, the keys to leave out of it, or None for all of it.
        gone: dict[Steps, Collection[str] | None] = dict.fromkeys(places)
        gone |= {each.steps: None if each.is_model else each.state for each in weights}
        above = {steps[:length] for steps in gone for length in range(len(steps) + 1)}

        def pruned(node: Any, steps: Steps) -> dict[Any, Any]:
            if (used := gone.get(steps, ())) is None or is_module(node):
                return {}
            left = {step: child for step, child in _branches(node).items() if step not in used}
            inner = {k: pruned(v, (*steps, k)) for k, v in left.items() if (*steps, k) in above}
            return {k: v for k, v in (left | inner).items() if k not in inner or v}

        return {**pruned(self.raw.root, ()), **self.raw.extras}

    def _search(self, keep_wrappers: bool) -> list[Weights]:
        found: list[Weights] = []
        seen: dict[int, Weights | None] = {}
        pending: deque[tuple[Steps, Any]] = deque([((), self.raw.root)])
        count = 0
        while pending:
            steps, node = pending.popleft()
            limits.check(len(steps), limits.NESTING, "levels of nesting")
            if id(node) not in seen:
                seen[id(node)] = weights = self._weights_at(steps, node)
                if not is_module(node) and steps not in self.optimizers:
                    pending += (
                        ((*steps, step), child)
                        for step, child in _branches(node).items()
                        if isinstance(child, _CONTAINERS)
                        and not (weights and step in weights.state)
                    )
            if weights := seen[id(node)]:
                found.append(dataclasses.replace(weights, steps=steps, keep_wrappers=keep_wrappers))
                count += len(weights.state)
                limits.check(count, limits.KEYS_IN_AN_INDEX, "keys")
        return found

    def _weights_at(self, steps: Steps, node: Any) -> Weights | None:
        if is_module(node):
            state, real = self._flattener.flatten(node)
            origin: Any = "torchscript" if is_scripted(node) else "module"
            return Weights(steps, state, None, origin, real) if state else None
        if not isinstance(node, Mapping | Placeholder):
            return None
        if _is_optimizer(held := attributes(node) if isinstance(node, Placeholder) else node):
            self.optimizers[steps] = held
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
            telling = (
                isinstance(v, Tensor) or keys.leaf(k) == EXTRA_STATE for k, v in state.items()
            )
            if not any(telling):
                return None
        if (metadata := extras.get(METADATA)) is not None:
            metadata = {k: v for k, v in items(metadata) if type(k) is str and isinstance(v, dict)}
        limits.check(max(map(len, state), default=0), limits.KEY_LENGTH, "characters in a key")
        return Weights(steps, state, metadata, mark=extras.get(MARK))

    def _nothing_found(self) -> str:
        if self._sharded:
            return (
                "It holds one rank's shards (DTensor or ShardedTensor), not whole weights. Save "
                "with hx.save_checkpoint or torch.distributed.checkpoint, on every rank."
            )
        what = kind_of(root := self.raw.root)
        if self.optimizers:
            what = "only an optimizer's state"
        elif isinstance(root, Mapping):
            names = [key_text((key,)) for key in root]
            what = f"no tensors under the keys {listed(names)}" if names else "an empty dict"
        elif is_scripted(root):
            what = "TorchScript without weights, as torch.jit.freeze leaves it"
        return (
            f"Expected weights (a dict of tensors, or a model), but found {what}. "
            "Check that this is the right file."
        )


def _is_optimizer(node: Mapping[Any, Any]) -> bool:
    """As torch lays one out, or as `torch.distributed.checkpoint` flattens it."""
    if isinstance(node.get("param_groups"), list):
        return True
    flat = all(type(key) is str and key.startswith(("state.", "param_groups.")) for key in node)
    return flat and any(key.startswith("param_groups.") for key in node)


def _is_entry(key: object, value: object) -> bool:
    if not isinstance(key, str) or isinstance(value, Tensor) or keys.leaf(key) == EXTRA_STATE:
        return isinstance(key, str)
    # Quantized modules keep tuples and dtypes among their weights.
    return "." in key and not isinstance(value, Mapping) and not is_module(value)
