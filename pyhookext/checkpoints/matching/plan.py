"""Everything that can be known about a load before the model is touched."""

import functools
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyhookext.checkpoints.errors import MismatchError
from pyhookext.checkpoints.matching import editing, keys, libraries
from pyhookext.checkpoints.matching.candidates import Candidates, Key, Weights
from pyhookext.checkpoints.matching.pairing import Pairing, shapes_agree
from pyhookext.checkpoints.matching.target import Target
from pyhookext.checkpoints.placeholders import Placeholder, kind_of
from pyhookext.checkpoints.sharing import identity, is_plain, ties
from pyhookext.text import counted, listed
from pyhookext.torch_internals.serialization import EXTRA_STATE, METADATA, counts_batches
from pyhookext.wrappers import join

_FLAT_SHARD = re.compile(r"(?<![^.])_?flat_param(_\d+)?$")
_ADAPTER = re.compile(r"(?<![^.])(lora[_.]|ia3_l|hada_w|lokr_w|prompt_embeddings)")


class Plan:
    """The state dict to hand to the model, and what is wrong with it."""

    def __init__(
        self,
        candidates: Candidates,
        key: Key,
        target: Target,
        rename: editing.Rename,
        transform: editing.Transform | None = None,
    ) -> None:
        best = _best_fits(candidates.options(key), target, rename)
        self.target, (self.weights, fit) = target, next(iter(best.items()))
        self.other_keys = [each.key for each in candidates.alternatives(self.weights)]
        self.notes = editing.unused(self.weights, rename, fit.names)
        self.dropped = [key for key in fit.state if key not in fit.names]
        if transform is not None:
            names = fit.names if rename is not None else self.weights.names
            fit = editing.transformed(fit, names, transform, self.dropped)
        self.pairing = fit = libraries.converted(fit, target.model, self.notes)
        if fit.pairs and len(best) > 1 and len(set(map(_tensors, best.values()))) > 1:
            raise MismatchError(
                f"Expected one set of weights to fit, but {listed([each.key for each in best])} "
                f"fit equally. Choose one with key={self.weights.key!r}."
            )
        self.unexpected = [key for key in fit.names if key not in fit.pairs]
        self._refuse_other_kinds()
        fit.refuse_ambiguity()
        self.pairs = {key: name for key, name in fit.pairs.items() if name in target.state}
        self.values = {name: fit.state[key] for key, name in self.pairs.items()}
        self.misfits: dict[str, str] = {}
        self._tie()
        self._compare()
        absent = [key for key in target.state if key not in self.values]
        self.optional = {key for key in absent if self._is_old_batch_counter(key)}
        ignored = libraries.ignorable(target, absent, self.unexpected)
        self.missing = [key for key in absent if key not in self.optional and key not in ignored]
        self.unexpected = [key for key in self.unexpected if key not in ignored]
        self._take_notes(ignored)

    def state_dict(self, leftovers: Iterable[str]) -> "OrderedDict[str, Any]":
        """The matched values, and the given unexpected keys where the model would look for them."""
        state = OrderedDict(self.values)
        for key in leftovers:
            state.setdefault(self.spelled(key), self.pairing.state[key])
        if self.weights.metadata is not None:
            found = ((path, self._metadata.get(keys.visible(path))) for path in self.target.modules)
            vars(state)[METADATA] = {path: dict(each) for path, each in found if each is not None}
        return state

    def spelled(self, key: str) -> str:
        """An unexpected key with the wrappers and prefix that its neighbours got."""
        for path in keys.ancestors(key):
            if path in self._moves:
                return join(self._moves[path], keys.below(key, path))
        name = self.pairing.names[key]
        return name if self.pairs else join(self.target.root, self.pairing.bare[name])

    @functools.cached_property
    def _moves(self) -> dict[str, str]:
        return keys.moved_modules(self.pairs)

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        return keys.moved_metadata(self.weights.metadata or {}, self._moves)

    def _is_old_batch_counter(self, key: str) -> bool:
        path, _, name = key.rpartition(".")
        if name != "num_batches_tracked" or not counts_batches(self.target.owners.get(path)):
            return False
        version = self._metadata.get(path, {}).get("version")
        return not isinstance(version, int) or version < 2

    def advice(self, missing: Sequence[str]) -> str:
        """`strict=False` is advised only where the user means the keys to be missing."""
        if any(_is_transposed(self.values[key], self.target.state[key]) for key in self.misfits):
            square = [key for key, value in self.values.items() if _is_square(value)]
            example = f", such as {listed(square, 2)}," if square else ""
            return (
                f"Some shapes fit only when transposed. Square weights{example} would pass "
                "unnoticed the wrong way round, so transpose by key, not by shape, with "
                "transform=. Then check the model against the original with hx.compare."
            )
        if self.misfits:
            drop = {next(iter(self.misfits)): None}
            return f"Adapt a tensor with transform=, or leave it out with rename={drop}."
        if not self.pairs:
            return "Check that it is this model's checkpoint, or pass rename={'old': 'new'}."
        if not missing:
            return "Pass strict=False to leave the unexpected keys out."
        if not self.unexpected and len(missing) <= len(self.dropped):
            return "If those are the keys that you dropped, pass strict=False."
        if not self.unexpected and libraries.is_whole_adapter(self.target.model, self.values):
            return "It is an adapter. Once the model has its base weights, pass strict=False."
        return "Pass rename= or transform= for keys that have changed, or find the missing weights."

    def _refuse_other_kinds(self) -> None:
        if shards := [key for key in self.unexpected if _FLAT_SHARD.search(key)]:
            raise MismatchError(
                "Expected named weights, but found one rank's flattened FSDP shard: "
                f"{listed(shards, 3)}. Load it into the same FSDP setup, and save it again with "
                "hx.save_checkpoint, FULL_STATE_DICT or torch.distributed.checkpoint."
            )
        adapters = [key for key in self.unexpected if _ADAPTER.search(key)]
        mostly_adapters = 2 * len(adapters) >= len(self.pairing.names) > 0
        without_base = 2 * len(self.pairing.pairs) < len(self.target.state)
        if mostly_adapters and without_base and not any(map(_ADAPTER.search, self.target.state)):
            raise MismatchError(
                "Expected a model's weights, but found only an adapter (LoRA or the like): "
                f"{listed(adapters, 3)}. Load the base model's checkpoint first, then the adapter "
                "with peft.PeftModel.from_pretrained."
            )

    def _tie(self) -> None:
        """A tied weight that the file has once counts for all its names."""
        for group in ties(self.target.state):
            if given := [key for key in group if key in self.values]:
                last = self.values[given[-1]]
                self.values.update({key: last for key in group if key not in given})
                if any(_differ(self.values[key], last) for key in given):
                    tied = f"{listed(given)} are tied in the model"
                    self.notes.append(f"{tied} but differ in the checkpoint; the last one wins.")

    def _compare(self) -> None:
        casts: Counter[tuple[torch.dtype, torch.dtype]] = Counter()
        for key, value in self.values.items():
            wanted = self.target.state[key]
            if not isinstance(wanted, Tensor) or keys.leaf(key) == EXTRA_STATE:
                if isinstance(value, Placeholder):
                    self.misfits[key] = f"{kind_of(value)}, which only its own code can rebuild"
            elif text := _misfit(value, wanted):
                self.misfits[key] = text
            elif value.dtype != wanted.dtype:
                casts[value.dtype, wanted.dtype] += 1
        for (old, new), count in casts.items():
            self.notes.append(f"Cast {counted(count, 'tensor')} from {old} to {new}.")

    def _take_notes(self, ignored: Iterable[str]) -> None:
        for verb, prefix in ("Removed", self.pairing.removed), ("Added", self.pairing.added):
            if prefix:
                self.notes.append(f"{verb} the prefix {prefix + '.'!r}.")
        if self.dropped:
            self.notes.append(f"Dropped by rename or transform: {listed(self.dropped, 3)}.")
        if ignored:
            self.notes.append(f"Ignored, as the model asks: {listed(list(ignored), 3)}.")
        if self.optional:
            self.notes.append("The checkpoint has no num_batches_tracked, as old ones do not.")
        if self.weights.is_model and any(EXTRA_STATE in key for key in self.missing):
            self.notes.append(f"{EXTRA_STATE} cannot be recovered from a whole pickled model.")


def _best_fits(
    options: list[Weights], target: Target, rename: editing.Rename
) -> dict[Weights, Pairing]:
    """Shapes come last, or a resized head would let another network take the model's place."""
    fits, scores = {}, {}
    for each in options:
        is_script = each.origin == "torchscript"
        wanted = target.with_plain_tensors(each.state) if is_script else target.state
        fits[each] = Pairing(each.state, editing.renamed(each, rename), wanted)
        scores[each] = -len(fits[each].pairs), each.origin == "siblings", each.preference
    best = {each: fit for each, fit in fits.items() if scores[each] == min(scores.values())}
    return {
        k: x for k, x in best.items() if len(best) == 1 or x.has_a_fitting_layer(x.pairs)
    } or best


def _tensors(fit: Pairing) -> frozenset[object]:
    """Equal for one state dict that a file holds under two keys."""
    return frozenset((fit.pairs.get(k, k), identity(fit.state[k])) for k in fit.pairs or fit.names)


def _differ(a: Any, b: Any) -> bool:
    if identity(a) == identity(b) or not (is_plain(a) and is_plain(b)):
        return False
    return (a.dtype, a.device) == (b.dtype, b.device) and not torch.equal(a, b)


def _is_transposed(value: object, wanted: Tensor) -> bool:
    """In any order of dimensions, since other frameworks also lay out convolutions otherwise."""
    if not isinstance(value, Tensor) or shapes_agree(value, wanted):
        return False
    return sorted(value.shape) == sorted(wanted.shape)


def _is_square(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2 and value.size(0) == value.size(1) > 1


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
