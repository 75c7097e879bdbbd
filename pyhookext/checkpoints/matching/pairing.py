"""Which key of a checkpoint belongs to which key of a model."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from pyhookext.checkpoints.errors import MismatchError
from pyhookext.checkpoints.matching.candidates import names_a_model
from pyhookext.checkpoints.matching.keys import (
    below,
    canonical,
    parent,
    refuse_collisions,
    without_wrappers,
)
from pyhookext.text import counted, listed
from pyhookext.wrappers import join


def shapes_agree(value: object, wanted: object) -> bool:
    if not isinstance(wanted, Tensor) or is_lazy(wanted):
        return True
    # Torch before 0.4 had no tensors without dimensions.
    allowed = [wanted.shape, (1,)] if wanted.dim() == 0 else [wanted.shape]
    return isinstance(value, Tensor) and value.shape in allowed


class Pairing:
    """Pairs keys that differ by wrappers and by at most one prefix.

    `state` and `names` give each key of the checkpoint its value, and its name after any editing.
    `pairs` gives it the model's key, where there is one.
    """

    def __init__(
        self, state: Mapping[str, Any], names: dict[str, str], target: Mapping[str, Any]
    ) -> None:
        self.state, self.names, self.target = state, names, target
        self.pairs, self.removed, self.added = names, "", ""
        self._rivals: list[str] = []
        if all(name in target for name in names.values()):
            return
        self._ours, self._theirs = _by_form(names.items()), _by_form((key, key) for key in target)
        moves = {move: self._paired(*move) for move in self._best_moves()}
        if len(moves) > 1:
            moves = {
                move: pairs
                for move, pairs in moves.items()
                if names_a_model("".join(move)) or self.has_a_fitting_layer(pairs)
            } or moves
            self._rivals = ["".join(move) for move in moves]
        (self.removed, self.added), self.pairs = next(iter(moves.items()))
        if (self.removed or self.added) and len(self.pairs) < len(names):
            # Keys that fit as they are still load, as they would with torch.
            taken = set(self.pairs.values())
            for key, found in self._paired("", "").items():
                if found not in taken:
                    self.pairs.setdefault(key, found)

    def misfits(self, pairs: Mapping[str, str]) -> list[str]:
        return [n for k, n in pairs.items() if not shapes_agree(self.state[k], self.target[n])]

    def has_a_fitting_layer(self, pairs: Mapping[str, str]) -> bool:
        """With one, these weights could be the model's own from before a layer was resized."""
        return bool(set(map(parent, pairs.values())) - set(map(parent, self.misfits(pairs))))

    def refuse_ambiguity(self) -> None:
        if self._rivals[1:]:
            first = self._rivals[0]
            fix = f"key={first!r}" if self.removed else f"rename={{'': {first!r}}}"
            raise MismatchError(
                f"Expected one prefix to fit, but {listed([f'{each}.' for each in self._rivals])} "
                f"fit equally ({counted(len(self.pairs), 'key')} each). Choose one with {fix}."
            )
        refuse_collisions(self.pairs)

    def _best_moves(self) -> list[tuple[str, str]]:
        """The prefixes to remove or to add that make the most keys fit."""
        ours, theirs = self._ours, self._theirs
        as_they_are, fewest = len(ours.keys() & theirs.keys()), min(len(ours), len(theirs))
        if as_they_are == fewest:
            return [("", "")]
        votes = {(prefix, ""): count for prefix, count in _prefixes(ours, theirs).items()}
        votes |= {("", prefix): count for prefix, count in _prefixes(theirs, ours).items()}
        most = max(votes.values(), default=0)
        # A few keys can end alike by chance.
        if most <= as_they_are or 2 * most < fewest:
            return [("", "")]
        return [move for move, count in votes.items() if count == most]

    def _paired(self, removed: str, added: str) -> dict[str, str]:
        pairs: dict[str, str] = {}
        for form, keys in self._ours.items():
            found = self._theirs.get(_moved(form, removed, added), ())
            if found[1:]:
                pairs.update(self._told_apart(keys, found, removed, added))
            elif found:
                pairs.update(dict.fromkeys(keys, found[0]))
        return pairs

    @functools.cached_property
    def bare(self) -> dict[str, str]:
        return without_wrappers(self.names.values())

    @functools.cached_property
    def _bare_target(self) -> dict[str, str]:
        return without_wrappers(self.target)

    def _told_apart(
        self, keys: tuple[str, ...], rivals: tuple[str, ...], removed: str, added: str
    ) -> dict[str, str]:
        """Tell `module.fc.weight` from `fc.weight` in a model that has both."""
        by_name = {self._bare_target[key]: key for key in rivals}
        spelled = [self.names[key] for key in keys]
        bare = [self.bare[name] for name in spelled]
        # Without all its siblings, a real child looks like a wrapper: the spelling goes first.
        for names in (bare, spelled) if len(keys) == len(rivals) else (spelled, bare):
            found = [by_name.get(_moved(name, removed, added), "") for name in names]
            if all(found):
                return dict(zip(keys, found, strict=True))
        raise MismatchError(
            f"Expected each key to fit one of the model's, but {listed(keys)} could be any of "
            f"{listed(rivals)}. Say which with rename=."
        )


def _by_form(names: Iterable[tuple[str, str]]) -> dict[str, tuple[str, ...]]:
    """Keys by their names' canonical form. Two share one where a real child is named `module`."""
    forms: dict[str, tuple[str, ...]] = {}
    for key, name in names:
        form = canonical(name)
        forms[form] = (*forms.get(form, ()), key)
    return forms


def _moved(name: str, removed: str, added: str) -> str:
    if removed:
        return below(name, removed) if name.startswith(f"{removed}.") else ""
    return join(added, name)


def _prefixes(longer: Iterable[str], shorter: Collection[str]) -> Counter[str]:
    """For each prefix, how many of `longer` are that prefix and one of `shorter`."""
    votes: Counter[str] = Counter()
    heads = {form.partition(".")[0] for form in shorter}
    for form in longer:
        start = 0
        for segment in form.split("."):
            if start and segment in heads and form[start:] in shorter:
                votes[form[: start - 1]] += 1
            start += len(segment) + 1
    return votes
