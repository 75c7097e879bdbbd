"""`pyhookext inspect`: what a checkpoint holds, without reading its tensors."""

import argparse
import json
import math
from collections import Counter
from typing import Any

from torch import Tensor

from pyhookext.checkpoints.formats.destination import Destination
from pyhookext.checkpoints.matching.candidates import Candidates, Key, Weights, key_text
from pyhookext.checkpoints.matching.keys import WRAPPERS
from pyhookext.checkpoints.placeholders import kind_of
from pyhookext.checkpoints.report import by_prefix
from pyhookext.devices.sizes import byte_text, bytes_of
from pyhookext.text import counted, printable

HELP = "show what a checkpoint holds"
_MOST_LINES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a checkpoint, shard index or folder")
    parser.add_argument("--key", help="which weights to describe, where the file has several")
    parser.add_argument("--json", action="store_true", help="print JSON, with every key's shape")


def run(arguments: argparse.Namespace) -> int:
    facts = describe(arguments.file, arguments.key)
    print(json.dumps(facts, indent=2) if arguments.json else as_text(facts))
    return 0


def describe(path: str, key: Key = None) -> dict[str, Any]:
    """What `--json` prints."""
    destination = Destination("meta")
    candidates = Candidates.read(path, destination)
    weights = candidates.choose(key)
    others = candidates.alternatives(weights)
    extras = candidates.rest(weights, *others, places=candidates.optimizers)
    return {
        "version": 1,
        "path": path,
        "format": candidates.raw.format,
        "devices": sorted(destination.tags),
        **_sizes(weights),
        "whole_model": weights.is_model,
        "wrappers": _wrappers(weights),
        "candidates": [_sizes(other) for other in others],
        "optimizers": [key_text(steps) for steps in candidates.optimizers],
        "extras": {key_text((name,)): _summary(value) for name, value in extras.items()},
        "shapes": {
            name: list(value.shape) if isinstance(value := weights.state[old], Tensor) else None
            for old, name in weights.names.items()
        },
    }


def _sizes(weights: Weights) -> dict[str, Any]:
    tensors = [value for value in weights.state.values() if isinstance(value, Tensor)]
    return {
        "key": weights.key,
        "tensors": len(tensors),
        "elements": sum(tensor.numel() for tensor in tensors),
        "bytes": sum(map(bytes_of, tensors)),
        "dtypes": dict(Counter(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)),
    }


def _wrappers(weights: Weights) -> list[str]:
    changed = [(old.split("."), new.split(".")) for old, new in weights.names.items() if old != new]
    return [w for w in WRAPPERS if any(old.count(w) > new.count(w) for old, new in changed)]


def _summary(value: object) -> object:
    if isinstance(value, Tensor):
        return f"<tensor of shape {tuple(value.shape)}>"
    if isinstance(value, dict | list | tuple | set):
        return f"<{kind_of(value)} of {len(value):,}>"
    if isinstance(value, str):
        return value if len(value) <= 60 else f"{value[:57]}..."
    if isinstance(value, float):
        # JSON has no NaN or infinity.
        return value if math.isfinite(value) else str(value)
    if value is None or (isinstance(value, int) and value.bit_length() <= 64):
        return value
    return f"<{kind_of(value)}>"


def as_text(facts: dict[str, Any]) -> str:
    whole = ", a whole model" if facts["whole_model"] else ""
    sections = {
        "format": [facts["format"] + whole],
        "devices": [", ".join(facts["devices"]) or "none recorded"],
        "wrappers": [", ".join(facts["wrappers"]) or "none"],
        "weights": [_size_line(facts)],
        "keys": by_prefix(facts["shapes"]),
        "candidates": [_size_line(other) for other in facts["candidates"]],
        "optimizers": facts["optimizers"],
        "extras": [f"{name} = {value}" for name, value in facts["extras"].items()],
    }
    rows = []
    for label, lines in sections.items():
        more = [f"and {len(lines) - _MOST_LINES:,} more"] if lines[_MOST_LINES:] else []
        for index, line in enumerate(lines[:_MOST_LINES] + more):
            rows.append(f"{'' if index else label:<10} {printable(line[:300])}")
    return "\n".join(rows)


def _size_line(sizes: dict[str, Any]) -> str:
    return (
        f"{sizes['key'] or '(top level)'}: {counted(sizes['tensors'], 'tensor')}, "
        f"{counted(sizes['elements'], 'element')}, {byte_text(sizes['bytes'])} "
        f"({', '.join(sizes['dtypes'])})"
    )
