"""Groups the sites that do the same job in repeated blocks, as `layers.*.mlp.down_proj` does."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pyhookext.record.record import BLOCK_OUTPUT, Record

# Up to this many sites at one `at` read best one by one, in the model's order.
MOST_UNFOLDED = 40
# Fewer sites than this gain nothing from being folded.
FEWEST_FOLDED = 3

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})", re.DOTALL)
# Two like blocks in a list are repeats. But `conv1` to `conv3`, or the two Linears of an MLP, each
# have a job of their own.
_FEWEST_BLOCKS, _FEWEST_OTHERS = 2, 4


class Role(NamedTuple):
    pattern: str
    at: str
    layer_type: str
    # In the record, by depth.
    places: list[int]
    # What the pattern's stars stand for at each place.
    numbers: list[tuple[int, ...]]


@dataclass
class _Module:
    layer_type: str = ""
    children: dict[str, "_Module"] = field(default_factory=dict)
    # Its own name's stem and number, if it is one of several repeats.
    repeat: tuple[str, int] | None = None


def roles(record: Record, places: Iterable[int]) -> list[Role]:
    """Blocks first, and in the model's order. A site that is not repeated has a role of its own."""
    chosen, root = record.chosen, _Module()
    for name, layer_type in chosen.kinds.items():
        _add(root, name).layer_type = layer_type
    owners = {place: _owner(record, place) for place in places}
    for name in owners.values():
        _add(root, name)
    _mark_repeats(root)

    members: dict[tuple[str, str, str], list[tuple[tuple[int, ...], int]]] = {}
    for place, owner in owners.items():
        name, at = record.sites[place].site
        pattern, numbers, layer_type = _generalised(root, owner)
        members.setdefault((pattern + name[len(owner) :], at, layer_type), []).append(
            (numbers, place)
        )
    found = [
        Role(*key, [place for _, place in each], [numbers for numbers, _ in each])
        for key, each in ((key, sorted(each)) for key, each in members.items())
    ]
    return sorted(found, key=lambda each: _block_order(record, each))


def _block_order(record: Record, role: Role) -> int:
    """A record has its blocks by name, which puts a decoder before its encoder."""
    if role.at != BLOCK_OUTPUT:
        return len(record.chosen.kinds)
    inside = f"{record.sites[role.places[0]].name}."
    return next((n for n, name in enumerate(record.chosen.kinds) if name.startswith(inside)), 0)


def _owner(record: Record, place: int) -> str:
    """The module, or the tap, with whose name the site's begins."""
    name, at = record.sites[place].site
    return name.rpartition(".")[0] if at.startswith("param") else record.chosen.layer_of(name)


def _add(module: _Module, name: str) -> _Module:
    for segment in name.split(".") if name else ():
        if segment not in module.children:
            module.children[segment] = _Module()
        module = module.children[segment]
    return module


def _mark_repeats(module: _Module) -> set[tuple[str, str]]:
    """Numbered siblings are repeats if they share half their layers. Returns the roles inside."""
    inside = {name: _mark_repeats(child) for name, child in module.children.items()}
    numbered = {name: match for name in inside if (match := _NUMBERED.fullmatch(name))}
    counts = Counter((match[1], role) for name, match in numbered.items() for role in inside[name])
    for name, match in numbered.items():
        child, stem = module.children[name], match[1]
        fewest = _FEWEST_BLOCKS if child.children and not stem else _FEWEST_OTHERS
        if 2 * sum(counts[stem, role] >= fewest for role in inside[name]) >= len(inside[name]):
            child.repeat = stem, int(match[2])
    own = {("", module.layer_type)} if module.layer_type or not inside else set()
    return own | {
        (f"{_segment(name, module.children[name])}.{pattern}", layer_type)
        for name, each in inside.items()
        for pattern, layer_type in each
    }


def _generalised(module: _Module, name: str) -> tuple[str, tuple[int, ...], str]:
    segments, numbers = [], []
    for segment in name.split(".") if name else ():
        module = module.children[segment]
        segments.append(_segment(segment, module))
        if module.repeat:
            numbers.append(module.repeat[1])
    return ".".join(segments), tuple(numbers), module.layer_type


def _segment(name: str, module: _Module) -> str:
    return f"{module.repeat[0]}*" if module.repeat else name
