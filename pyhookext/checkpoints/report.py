"""What a load did, or why it was refused, in a few lines however many keys there are."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pyhookext.checkpoints.errors import MismatchError
from pyhookext.checkpoints.matching.keys import canonical, leaf
from pyhookext.checkpoints.matching.plan import Plan
from pyhookext.text import counted, listed, printable

_LINES = 6
_SUGGESTIONS = 3
# difflib is slow, and the first few thousand keys show the pattern.
_KEYS_TO_COMPARE = 2000


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LoadReport:
    # The model's keys that were written.
    loaded: list[str]
    # From the checkpoint's key to the model's, where they differ.
    renamed: dict[str, str]
    # The model's keys that the checkpoint lacks.
    missing: list[str]
    # The checkpoint's keys that the model lacks.
    unexpected: list[str]
    # Where in the checkpoint the weights were, and where it has others.
    key: str
    candidates: list[str]
    # What it holds besides weights and optimizers, such as the epoch.
    extras: dict[Any, Any]
    notes: list[str]

    def __repr__(self) -> str:
        where = f" from {self.key!r}" if self.key else ""
        lines = [f"Loaded {counted(len(self.loaded), 'key')}{where}."]
        if self.candidates:
            lines.append(f"Other weights, which key= selects: {listed(self.candidates)}.")
        lines += _section("Renamed", len(self.renamed), _renamings(self.renamed))
        return _text([*lines, *_strays(self.missing, self.unexpected), *self.notes])


def refusal(plan: Plan, missing: Sequence[str], unexpected: Sequence[str]) -> MismatchError:
    problem = "does not fit the model" if plan.pairs else "has no key that matches the model"
    misfits = [f"{key}: {why}" for key, why in plan.misfits.items()]
    lines = [f"The checkpoint {problem}, so nothing was loaded."]
    lines += [*_section("Mismatched", len(misfits), misfits), *_strays(missing, unexpected)]
    if plan.other_keys:
        lines.append(f"That is {plan.weights.key!r}. With key=, choose {listed(plan.other_keys)}.")
    return MismatchError(_text([*lines, *plan.notes, plan.advice(missing)]))


def _text(lines: list[str]) -> str:
    return "\n".join(printable(line if len(line) < 400 else f"{line[:400]}...") for line in lines)


def _section(title: str, count: int, lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - _LINES:,} more"] if lines[_LINES:] else []
    return [f"{title} ({count:,}):", *(f"  {x}" for x in lines[:_LINES] + more)] if count else []


def _strays(missing: Sequence[str], unexpected: Sequence[str]) -> list[str]:
    return [
        *_section("Missing from the checkpoint", len(missing), by_prefix(missing)),
        *_section("Unexpected in the checkpoint", len(unexpected), by_prefix(unexpected)),
        *_near_matches(missing, unexpected),
    ]


def by_prefix(keys: Collection[str]) -> list[str]:
    """The keys, grouped at the greatest depth that leaves few enough lines."""
    if len(keys) <= _LINES:
        return list(keys)
    split = [key.split(".") for key in keys]
    chosen: dict[str, list[str]] = {}
    for depth in range(1, 12):
        groups: dict[str, list[str]] = {}
        for key, segments in zip(keys, split, strict=True):
            groups.setdefault(".".join(segments[:depth]), []).append(key)
        if chosen and len(groups) > _LINES:
            break
        chosen = groups
    return [
        f"{prefix}.* ({len(group):,} keys, such as {group[0]})" if group[1:] else group[0]
        for prefix, group in chosen.items()
    ]


def _renamings(renamed: Mapping[str, str]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for old, new in renamed.items():
        olds, news = old.split("."), new.split(".")
        while olds and news and olds[-1] == news[-1]:
            del olds[-1], news[-1]
        groups.setdefault((".".join([*olds, "*"]), ".".join([*news, "*"])), []).append(old)
    return [
        f"{old} -> {new} ({len(keys):,} keys)" if keys[1:] else f"{keys[0]} -> {renamed[keys[0]]}"
        for (old, new), keys in groups.items()
    ]


def _near_matches(missing: Sequence[str], unexpected: Sequence[str]) -> list[str]:
    offered = {canonical(key)[:200]: key for key in unexpected[:_KEYS_TO_COMPARE]}
    lines = []
    for key in missing[:_SUGGESTIONS]:
        # Failing that, any key will do: `gamma` may have become `weight`.
        alike = [form for form in offered if leaf(form) == leaf(key)] or list(offered)
        for form in difflib.get_close_matches(canonical(key), alike, n=1):
            lines.append(f"Did you mean {offered.pop(form)!r} for {key!r}?")
    return lines
