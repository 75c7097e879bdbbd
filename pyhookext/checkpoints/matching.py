"""Which key of a checkpoint belongs to which key of a model."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from pyhookext.checkpoints.errors import MismatchError
from pyhookext.checkpoints.keys import (
    ancestors,
    below,
    canonical,
    refuse_collisions,
    without_wrappers,
)
from pyhookext.checkpoints.weights import Weights
from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.text import counted, listed
from pyhookext.wrappers import join

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


@dataclasses.dataclass
class Match:
    # The checkpoint's keys after `rename`, without those that it dropped.
    names: dict[str, str]
    # From the checkpoint's key to the model's.
    pairs: dict[str, str]
    removed: str = ""
    added: str = ""
    # The prefixes that fit as well as the chosen one.
    rivals: Collection[str] = ()

    def refuse_ambiguity(self) -> None:
        if self.rivals:
            first = next(iter(self.rivals))
            fix = f"key={first!r}" if self.removed else f"rename={{'': {first!r}}}"
            raise MismatchError(
                f"Expected one prefix to fit, but {listed([f'{each}.' for each in self.rivals])} "
                f"fit equally ({counted(len(self.pairs), 'key')} each). Choose one with {fix}."
            )
        refuse_collisions(self.pairs)


def shapes_agree(value: object, wanted: object) -> bool:
    if not isinstance(wanted, Tensor) or is_lazy(wanted):
        return True
    # Torch before 0.4 had no tensors without dimensions.
    allowed = [wanted.shape, (1,)] if wanted.dim() == 0 else [wanted.shape]
    return isinstance(value, Tensor) and value.shape in allowed


def match(weights: Weights, target: Mapping[str, Any], rename: Rename = None) -> Match:
    names = _renamed(weights, rename)
    if all(name in target for name in names.values()):
        return Match(names, names)
    forms, their_forms = list(map(canonical, names.values())), list(map(canonical, target))
    if whole := _one_to_one(names, forms, list(target), their_forms):
        return whole
    ours, theirs = _Spellings(names, names.values(), forms), _Spellings(target, target, their_forms)
    removed, added, rivals = _infer_prefix(ours, theirs, weights.state, target)
    pairs: dict[str, str] = {}
    for form, key in ours.first.items():
        wanted = _moved(form, removed, added)
        if wanted in theirs.crowded:
            pairs.update(_untangle(ours, form, theirs, wanted, removed, added))
        elif wanted is not None and (found := theirs.first.get(wanted)) is not None:
            pairs[key] = found
            if form in ours.crowded:
                pairs.update(dict.fromkeys(ours.crowded[form], pairs[key]))
    if (removed or added) and len(pairs) < len(names):
        # Keys that fit as they are still load, as they would with torch.
        taken = set(pairs.values())
        for form, key in ours.first.items():
            if key not in pairs and form in theirs.first and theirs.first[form] not in taken:
                pairs[key] = theirs.first[form]
    return Match(names, pairs, removed, added, rivals)


class _Spellings:
    """Keys by their canonical form. Two share one where a real child is named `module`."""

    def __init__(self, keys: Collection[str], names: Collection[str], forms: Iterable[str]) -> None:
        self._keys, self._names = keys, names
        self.first: dict[str, str] = {}
        self.crowded: dict[str, list[str]] = {}
        for key, form in zip(keys, forms, strict=True):
            if (first := self.first.setdefault(form, key)) != key:
                self.crowded.setdefault(form, [first]).append(key)

    def keys(self, form: str) -> list[str]:
        return self.crowded.get(form) or [self.first[form]]

    @functools.cached_property
    def names(self) -> dict[str, str]:
        return dict(zip(self._keys, self._names, strict=True))

    @functools.cached_property
    def bare(self) -> dict[str, str]:
        return without_wrappers(self._names)


def _one_to_one(
    names: dict[str, str], forms: list[str], their_keys: list[str], their_forms: list[str]
) -> Match | None:
    """The usual case, in which every key fits. The total lengths then give the prefix away."""
    if len(forms) != len(their_forms):
        return None
    excess = (sum(map(len, forms)) - sum(map(len, their_forms))) // len(forms)
    removed = forms[0][: excess - 1] if excess > 0 else ""
    added = their_forms[0][: -excess - 1] if excess < 0 else ""
    # Keys come nearly sorted, so this reads memory in order where a hash table would not.
    orders = (sorted(range(len(each)), key=each.__getitem__) for each in (forms, their_forms))
    found, previous = [""] * len(forms), None
    for ours, theirs in zip(*orders, strict=True):
        form = their_forms[theirs]
        if form == previous or form != _moved(forms[ours], removed, added):
            return None
        found[ours], previous = their_keys[theirs], form
    return Match(names, dict(zip(names, found, strict=True)), removed, added)


def _moved(name: str, removed: str, added: str) -> str | None:
    if removed:
        return below(name, removed) if name.startswith(f"{removed}.") else None
    return join(added, name)


def _untangle(
    ours: _Spellings, form: str, theirs: _Spellings, wanted: str, removed: str, added: str
) -> dict[str, str]:
    """Tell `module.fc.weight` from `fc.weight` in a model that has both."""
    keys, rivals = ours.keys(form), theirs.keys(wanted)
    by_name = {theirs.bare[key]: key for key in rivals}
    bare, spelled = (ours.bare[ours.names[key]] for key in keys), (ours.names[key] for key in keys)
    # Without all its siblings, a real child looks like a wrapper: then the spelling comes first.
    for names in (bare, spelled) if len(keys) == len(rivals) else (spelled, bare):
        found = [by_name.get(_moved(name, removed, added) or "") for name in names]
        if None not in found:
            return {key: str(target) for key, target in zip(keys, found, strict=True)}
    raise MismatchError(
        f"Expected each key to fit one of the model's, but {listed(keys)} could be any of "
        f"{listed(rivals)}. Say which with rename=."
    )


def _infer_prefix(
    ours: _Spellings, theirs: _Spellings, state: Mapping[str, Any], target: Mapping[str, Any]
) -> tuple[str, str, list[str]]:
    """The prefix to remove or to add that makes the most keys fit, and any that do as well."""
    as_they_are = sum(form in theirs.first for form in ours.first)
    fewest = min(len(ours.first), len(theirs.first))
    if as_they_are == fewest:
        return "", "", []
    votes = {
        **{(prefix, ""): n for prefix, n in _prefixes(ours.first, theirs.first).items()},
        **{("", prefix): n for prefix, n in _prefixes(theirs.first, ours.first).items()},
    }
    most = max(votes.values(), default=0)
    # A few keys can end alike by chance.
    if most <= as_they_are or 2 * most < fewest:
        return "", "", []
    best = [move for move, count in votes.items() if count == most]
    if best[1:]:

        def agree(our_form: str, their_form: str) -> bool:
            return shapes_agree(state[ours.first[our_form]], target[theirs.first[their_form]])

        removing = _prefixes(ours.first, theirs.first, agree)
        adding = _prefixes(theirs.first, ours.first, lambda theirs, ours: agree(ours, theirs))
        fitting = {move: removing[move[0]] + adding[move[1]] for move in best}
        most = max(fitting.values())
        best = [move for move in best if fitting[move] == most]
    return *best[0], [removed or added for removed, added in best] if best[1:] else []


def _prefixes(
    longer: Iterable[str], shorter: Collection[str], agree: Callable[[str, str], bool] | None = None
) -> Counter[str]:
    """For each prefix, how many of `longer` are that prefix and one of `shorter`."""
    votes: Counter[str] = Counter()
    # Few, so that most guesses fail here and not in a table too large for the processor's cache.
    heads = {form.partition(".")[0] for form in shorter}
    for form in longer:
        start = 0
        for segment in form.split("."):
            if start and segment in heads:
                rest = form[start:]
                if rest in shorter and (agree is None or agree(form, rest)):
                    votes[form[: start - 1]] += 1
            start += len(segment) + 1
    return votes


def _renamed(weights: Weights, rename: Rename) -> dict[str, str]:
    if rename is None:
        return {key: key for key in weights.state}
    if isinstance(rename, Mapping):
        for old, new in rename.items():
            if not isinstance(old, str) or not isinstance(new, str | None):
                raise InvalidTypeError(
                    f"Expected rename to map a prefix to a prefix or None, but found {old!r}: "
                    f"{new!r}."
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
    hits = [
        (len(text) - len(prefix), text, prefix)
        for text in (name, key)
        for prefix in (text, *ancestors(text))
        if prefix in table
    ]
    if not hits:
        return name
    _, text, prefix = min(hits, key=lambda hit: hit[0])
    new = table[prefix]
    return None if new is None else join(new, below(text, prefix))
