"""A `torch.distributed.checkpoint` folder, put together in one process.

Torch's own reader unpickles `.metadata`, and every value that is no tensor, without restriction.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import FormatError, parsing
from pyhookext.checkpoints.formats import tensors
from pyhookext.checkpoints.formats.destination import Destination, RawCheckpoint
from pyhookext.checkpoints.formats.detection import read_bytes, read_file
from pyhookext.checkpoints.formats.sharded import files_within
from pyhookext.checkpoints.formats.streams import Stream, map_file
from pyhookext.checkpoints.placeholders import attributes

# With `use_collectives=False` each rank describes its own part.
METADATA_NAME = re.compile(r"(?:__(\d+))?\.metadata")
_COPY_ALL = "Check that the files of every rank are there, and whole."


def read_distributed(folder: Path, destination: Destination) -> RawCheckpoint:
    names = [".metadata"]
    if not (folder / ".metadata").exists():
        found = filter(None, (METADATA_NAME.fullmatch(each.name) for each in folder.iterdir()))
        names = [each[0] for each in sorted(found, key=lambda each: int(each[1] or 0))] or names
    parts = [read_file(folder / name, Destination()).root for name in names]
    with parsing(folder):
        paths: dict[str, Any] = {}
        described, pieces, seen = {}, defaultdict(list), set()
        for metadata in parts:
            described.update(metadata.state_dict_metadata)
            paths.update(attributes(metadata).get("planner_data") or {})
            for index, where in metadata.storage_data.items():
                if attributes(where).get("transform_descriptors"):
                    raise FormatError("An extension has encoded its shards. Save it without one.")
                if not (isinstance(where.relative_path, str) and isinstance(index.fqn, str)):
                    raise ValueError("a piece of a tensor has no name")
                tensors.check_shape(offset := attributes(index).get("offset") or ())
                # Every rank writes what is replicated. The first rank's copy is taken.
                if (piece := (index.fqn, *offset)) not in seen:
                    seen.add(piece)
                    pieces[where.relative_path].append((index, where))
        limits.check(len(described), limits.KEYS_IN_AN_INDEX, "keys")
        files = files_within(folder, pieces)
        values = _allocate(described, sum(f.stat().st_size for f in files.values()), destination)
        unfilled = {name: tensor.numel() for name, tensor in values.items()}
    for name, file in files.items():
        with parsing(file):
            stream = Stream(map_file(file))
            for index, where in pieces[name]:
                stream.seek(where.offset)
                data = stream.view(where.length)
                if index.fqn in unfilled:
                    unfilled[index.fqn] -= _fill(values[index.fqn], index.offset, data)
                else:
                    values[index.fqn] = read_bytes(data, destination).root
    with parsing(folder):
        for name, count in unfilled.items():
            if count:
                raise FormatError(f"The pieces of {name!r} do not add up to its shape. {_COPY_ALL}")
            values[name] = destination.tensor(values[name], borrowed=False)
        # The planner's order is the state dict's own.
        ordered = (name for name in {**paths, **described} if name in described)
        root = _nest((paths.get(name, (name,)), values[name]) for name in ordered)
    return RawCheckpoint("distributed", root)


def _allocate(described: dict[str, Any], size: int, destination: Destination) -> dict[str, Any]:
    shapes = {name: each for name, each in described.items() if "chunks" in attributes(each)}
    dtypes = {}
    for name, each in shapes.items():
        tensors.check_shape(each.size)
        state = each.properties.state
        dtypes[name] = state["dtype"] if isinstance(state, dict) else state[0]
    total = sum(math.prod(each.size) * dtypes[name].itemsize for name, each in shapes.items())
    if total > size:
        raise FormatError(
            f"Its shards have {size:,} bytes, but its tensors need {total:,}. {_COPY_ALL}"
        )
    device = "cpu" if destination.wants_data else "meta"
    return {
        name: torch.zeros(each.size, dtype=dtypes[name], device=device)
        for name, each in shapes.items()
    }


def _fill(whole: Tensor, offsets: torch.Size, data: memoryview) -> int:
    piece: Tensor = read_bytes(data, Destination(whole.device, mmap=True)).root
    if piece.numel():
        for dimension, (offset, size) in enumerate(zip(offsets, piece.shape, strict=True)):
            whole = whole.narrow(dimension, offset, size)
        if whole.shape != piece.shape:
            raise ValueError("a piece of a tensor has the wrong shape")
        whole.copy_(piece)
    return piece.numel()


def _nest(flat: Iterable[tuple[Sequence[Any], Any]]) -> Any:
    """Undo the planner's flattening, in whose paths a number is a place in a list."""
    root: dict[Any, Any] = {}
    branches: list[tuple[dict[Any, Any], Any]] = []
    for path, value in flat:
        limits.check(len(path), limits.NESTING, "levels of nesting")
        if not all(isinstance(step, str | int) for step in path):
            raise ValueError("a value has no name")
        node = root
        for step in path[:-1]:
            if step not in node:
                node[step] = {}
                branches.append((node, step))
            node = node[step]
        node[path[-1]] = value
    for parent, step in reversed(branches):
        if set(parent[step]) == set(range(len(parent[step]))):
            parent[step] = [parent[step][i] for i in range(len(parent[step]))]
    return root
