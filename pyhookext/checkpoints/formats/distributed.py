"""A `torch.distributed.checkpoint` folder, put together in one process.

Torch's own reader unpickles `.metadata`, and every value that is no tensor, without restriction.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import FormatError
from pyhookext.checkpoints.formats import tensors
from pyhookext.checkpoints.formats.contents import Contents, Destination
from pyhookext.checkpoints.formats.sharded import files_within
from pyhookext.checkpoints.formats.single import blaming, read_bytes, read_file
from pyhookext.checkpoints.formats.streams import Stream, map_file
from pyhookext.checkpoints.placeholders import attributes

METADATA_FILE = ".metadata"


def read_distributed(folder: Path, destination: Destination) -> Contents:
    metadata = read_file(folder / METADATA_FILE, Destination()).root
    with blaming(folder):
        described = metadata.state_dict_metadata
        limits.check(len(described), limits.KEYS_IN_AN_INDEX, "keys")
        pieces = defaultdict(list)
        for index, where in metadata.storage_data.items():
            if attributes(where).get("transform_descriptors"):
                raise FormatError(
                    "Its shards are compressed or encrypted by an extension. "
                    "Save it again without one."
                )
            if not (isinstance(where.relative_path, str) and isinstance(index.fqn, str)):
                raise ValueError("a piece of a tensor has no name")
            pieces[where.relative_path].append((index, where))
        files = files_within(folder, pieces)
        values = _allocate(described, sum(f.stat().st_size for f in files.values()), destination)
        unfilled = {name: tensor.numel() for name, tensor in values.items()}
    for name, file in files.items():
        with blaming(file):
            stream = Stream(map_file(file))
            for index, where in pieces[name]:
                stream.seek(where.offset)
                data = stream.view(where.length)
                if index.fqn in unfilled:
                    unfilled[index.fqn] -= _fill(values[index.fqn], index.offset, data)
                else:
                    values[index.fqn] = read_bytes(data, destination).root
    with blaming(folder):
        for name, count in unfilled.items():
            if count:
                raise ValueError(f"the pieces of {name!r} do not add up to its shape")
            values[name] = destination.tensor(values[name], borrowed=False)
        paths = attributes(metadata).get("planner_data") or {}
        root = _nest((paths.get(name, (name,)), values[name]) for name in described)
    return Contents("distributed", root)


def _allocate(described: dict[str, Any], size: int, destination: Destination) -> dict[str, Any]:
    shapes = {name: each for name, each in described.items() if "chunks" in attributes(each)}
    dtypes = {}
    for name, each in shapes.items():
        tensors.check_shape(each.size)
        state = each.properties.state
        dtypes[name] = state["dtype"] if isinstance(state, dict) else state[0]
    total = sum(math.prod(each.size) * dtypes[name].itemsize for name, each in shapes.items())
    if total > size:
        raise EOFError(f"its shards have {size:,} bytes, but its tensors need {total:,}")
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
