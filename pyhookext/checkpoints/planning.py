"""Everything that can be known about a load before the model is touched."""

import functools
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.checkpoints.errors import MismatchError
from pyhookext.checkpoints.keys import (
    ancestors,
    below,
    canonical,
    leaf,
    moved_metadata,
    moved_modules,
    parent,
    visible,
    without_wrappers,
)
from pyhookext.checkpoints.matching import Match, Rename, match, shapes_agree
from pyhookext.checkpoints.placeholders import Placeholder, kind_of
from pyhookext.checkpoints.sharing import identity, is_plain, ties
from pyhookext.checkpoints.weights import Key, Survey, Weights, together
from pyhookext.text import counted, listed
from pyhookext.torch_internals.serialization import (
    EXTRA_STATE,
    METADATA,
    adapts_on_load,
    counts_batches,
)
from pyhookext.wrappers import join, unwrap, wrapped_attribute

_MOST_CANDIDATES = 16
_FLAT_SHARD = re.compile(r"(?<![^.])_?flat_param(_\d+)?$")
_ADAPTER = re.compile(r"(?<![^.])(lora[_.]|ia3_l|hada_w|lokr_w|prompt_embeddings)")


class Target:
    """A model, as a place to load into."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.state: dict[str, Any] = model.state_dict(keep_vars=True)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.adapting = {visible(path) for path, m in self.modules.items() if adapts_on_load(m)}

    def may_adapt(self, key: str) -> bool:
        """Whether the model's own load code has a say about `key`."""
        return bool(self.adapting) and not self.adapting.isdisjoint(ancestors(key))

    def keys_for(self, weights: Weights) -> dict[str, Any]:
        if weights.origin != "torchscript":
            return self.state
        # TorchScript does not tell weights from a module's other tensors.
        names = set(map(leaf, weights.state))
        loose = (
            join(visible(path), name)
            for path, module in self.modules.items()
            for name in (() if wrapped_attribute(module) else names)
            if not hasattr(type(module), name) and isinstance(getattr(module, name, None), Tensor)
        )
        return {**dict.fromkeys(loose), **self.state}


def choose(survey: Survey, key: Key, target: Target, rename: Rename) -> tuple[Weights, Match]:
    """The set of weights that fits the model best; of equals, the likeliest."""
    options = survey.weights[:_MOST_CANDIDATES] if key is None else [survey.choose(key)]
    families: dict[object, list[Weights]] = {}
    for each in options:
        if each.steps:
            families.setdefault(each.steps[:-1], []).append(each)
    combined = [together(family) for family in families.values() if family[1:]]
    matches = {each: match(each, target.keys_for(each), rename) for each in options + combined}
    if len(matches) == 1:
        return options[0], matches[options[0]]

    def fit(weights: Weights) -> tuple[int, int]:
        pairs = matches[weights].pairs.items()
        return len(pairs), sum(
            shapes_agree(weights.state[k], target.state.get(n)) for k, n in pairs
        )

    def tensors(weights: Weights) -> dict[str, object]:
        return {name: identity(weights.state[k]) for k, name in matches[weights].pairs.items()}

    fits = {each: fit(each) for each in matches}
    best = max(matches, key=fits.__getitem__)
    if best in options and matches[best].pairs:
        equals = [each for each in options if (fits[each], each.rank) == (fits[best], best.rank)]
        if any(tensors(each) != tensors(best) for each in equals[1:]):
            raise MismatchError(
                f"Expected one set of weights to fit, but {listed([each.key for each in equals])} "
                f"fit equally. Choose one with key={best.key!r}."
            )
    return best, matches[best]


class Plan:
    """The state dict to hand to the model, and what is wrong with it."""

    def __init__(self, weights: Weights, found: Match, target: Target) -> None:
        self.weights, self.target, self.match = weights, target, found
        self.notes: list[str] = []
        self.unexpected = _left_over(found.names, found.pairs)
        self._refuse_other_kinds()
        found.refuse_ambiguity()
        self.pairs = found.pairs
        if weights.origin == "torchscript":
            self.pairs = {key: name for key, name in found.pairs.items() if name in target.state}
        self.values = {name: weights.state[key] for key, name in self.pairs.items()}
        self._excuse()
        self._tie()
        absent = _left_over(target.state, self.values)
        self.optional = {key for key in absent if self._is_optional(key)}
        self.missing = [key for key in absent if key not in self.optional]
        self.misfits: dict[str, str] = {}
        self._compare()
        self._take_notes()

    def state_dict(self, leftovers: Iterable[str]) -> "OrderedDict[str, Any]":
        """The matched values, and the given unexpected keys where the model would look for them."""
        state = OrderedDict(self.values)
        for key in leftovers:
            state.setdefault(self.spelled(key), self.weights.state[key])
        if self.weights.metadata is not None:
            paths = ((path, self._metadata.get(visible(path))) for path in self.target.modules)
            vars(state)[METADATA] = {path: dict(each) for path, each in paths if each is not None}
        return state

    def spelled(self, key: str) -> str:
        """An unexpected key with the wrappers and prefix that its neighbours got."""
        for path in ancestors(key):
            if path in self._moves:
                return join(self._moves[path], below(key, path))
        name = self.match.names[key]
        return name if self.pairs else join(self._root, self._bare[name])

    def parameter_named(self, name: str) -> object:
        """The model's tensor for a key of the checkpoint, or None."""
        key = self.pairs.get(name) or self._by_form.get(canonical(name))
        return self.target.state[key] if key else None

    @functools.cached_property
    def _by_form(self) -> dict[str, str]:
        return {canonical(key): name for key, name in self.pairs.items()}

    @functools.cached_property
    def _moves(self) -> dict[str, str]:
        return moved_modules(self.pairs)

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        metadata = self.weights.metadata
        return moved_metadata(metadata, self._moves) if metadata else {}

    @functools.cached_property
    def _bare(self) -> dict[str, str]:
        return without_wrappers(self.match.names.values())

    @functools.cached_property
    def _root(self) -> str:
        inner = unwrap(self.target.model)
        return visible(next(path for path, each in self.target.modules.items() if each is inner))

    @functools.cached_property
    def _batch_counters(self) -> set[str]:
        return {visible(path) for path, each in self.target.modules.items() if counts_batches(each)}

    def _is_optional(self, key: str) -> bool:
        if leaf(key) != "num_batches_tracked" or parent(key) not in self._batch_counters:
            return False
        version = self._metadata.get(parent(key), {}).get("version")
        return not isinstance(version, int) or version < 2

    def _refuse_other_kinds(self) -> None:
        if shards := [key for key in self.unexpected if _FLAT_SHARD.search(key)]:
            raise MismatchError(
                "Expected named weights, but found one rank's flattened FSDP shard: "
                f"{listed(shards, 3)}. Load it into the same FSDP setup, and save it again with "
                "hx.save_checkpoint, FULL_STATE_DICT or torch.distributed.checkpoint."
            )
        adapters = [key for key in self.unexpected if _ADAPTER.search(key)]
        mostly_adapters = 2 * len(adapters) >= len(self.match.names) > 0
        without_base = 2 * len(self.match.pairs) < len(self.target.state)
        if mostly_adapters and without_base and not any(map(_ADAPTER.search, self.target.state)):
            raise MismatchError(
                "Expected a model's weights, but found only an adapter (LoRA or the like): "
                f"{listed(adapters, 3)}. Load the base model's checkpoint first, then the adapter "
                "with peft.PeftModel.from_pretrained."
            )

    def _excuse(self) -> None:
        """Transformers' models name the keys that their older checkpoints have in excess."""
        patterns = getattr(unwrap(self.target.model), "_keys_to_ignore_on_load_unexpected", None)
        excused = {k: None for k in self.unexpected for p in patterns or () if re.search(p, k)}
        if excused:
            self.unexpected = [key for key in self.unexpected if key not in excused]
            self.notes.append(f"Ignored, as the model asks: {listed(excused, 3)}.")

    def _tie(self) -> None:
        """A tied weight that the file has once counts for all its names."""
        for group in ties(self.target.state):
            given = [key for key in group if key in self.values]
            if not given:
                continue
            last = self.values[given[-1]]
            if any(_differ(self.values[key], last) for key in given):
                self.notes.append(
                    f"{listed(given)} are tied in the model but differ in the checkpoint; "
                    "the last one wins."
                )
            self.values.update({key: last for key in group if key not in given})

    def _compare(self) -> None:
        casts: Counter[tuple[torch.dtype, torch.dtype]] = Counter()
        for key, value in self.values.items():
            wanted = self.target.state[key]
            if not isinstance(wanted, Tensor) or leaf(key) == EXTRA_STATE:
                if isinstance(value, Placeholder):
                    self.misfits[key] = f"{kind_of(value)}, which only its own code can rebuild"
            elif text := _misfit(value, wanted):
                self.misfits[key] = text
            elif value.dtype != wanted.dtype:
                casts[value.dtype, wanted.dtype] += 1
        for (old, new), count in casts.items():
            self.notes.append(f"Cast {counted(count, 'tensor')} from {old} to {new}.")

    def _take_notes(self) -> None:
        if self.match.removed:
            self.notes.append(f"Removed the prefix {self.match.removed + '.'!r}.")
        if self.match.added:
            self.notes.append(f"Added the prefix {self.match.added + '.'!r}.")
        if dropped := _left_over(self.weights.state, self.match.names):
            self.notes.append(f"Dropped by rename: {listed(dropped, 3)}.")
        if self.optional:
            self.notes.append("The checkpoint has no num_batches_tracked, as old ones do not.")
        if self.weights.origin != "dict" and any(leaf(key) == EXTRA_STATE for key in self.missing):
            self.notes.append(
                f"{EXTRA_STATE} cannot be recovered from a whole pickled model, since only the "
                "model's own code can compute it. Save its state_dict() instead."
            )


def _left_over(keys: Collection[str], subset: Collection[str]) -> list[str]:
    return [key for key in keys if key not in subset] if len(subset) < len(keys) else []


def _differ(a: Any, b: Any) -> bool:
    if identity(a) == identity(b) or not (is_plain(a) and is_plain(b)):
        return False
    return (a.dtype, a.device) == (b.dtype, b.device) and not torch.equal(a, b)


def _misfit(value: object, wanted: Tensor) -> str | None:
    """Why `value` cannot be copied into `wanted`."""
    if not isinstance(value, Tensor):
        return f"{kind_of(value)} in the checkpoint, a tensor in the model"
    if value.is_meta:
        return "no values in the checkpoint, which was saved on the meta device"
    if not shapes_agree(value, wanted):
        return f"shape {tuple(value.shape)} in the checkpoint, {tuple(wanted.shape)} in the model"
    if value.layout != wanted.layout:
        return f"{value.layout} in the checkpoint, {wanted.layout} in the model"
    quantized = value.dtype != wanted.dtype and (value.is_quantized or wanted.is_quantized)
    if quantized or (value.is_complex() and not wanted.is_complex()):
        return f"{value.dtype} in the checkpoint, {wanted.dtype} in the model"
    return None
