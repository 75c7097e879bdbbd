"""A `torch.distributed.checkpoint` folder, put together in one process.

Torch's own reader unpickles `.metadata`, and every value that is no tensor, without restriction.
"""

import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import FormatError, parsing
from pyhookext.checkpoints.formats.destination import Destination, RawCheckpoint
from pyhookext.checkpoints.formats.mapped_files import map_file
from pyhookext.checkpoints.formats.single_files import files_within, read_file, read_mapped
from pyhookext.checkpoints.formats.tensors import check_shape
from pyhookext.checkpoints.placeholders import attributes

# With `use_collectives=False` each rank describes its own part.
METADATA_NAME = re.compile(r"(__\d+)?\.metadata")
_COPY_ALL = "Check that the files of every rank are there, and whole."


def read_distributed(folder: Path, to: Destination) -> RawCheckpoint:
    names = sorted(filter(METADATA_NAME.fullmatch, os.listdir(folder)), key=lambda x: (len(x), x))
    names = names if names and ".metadata" not in names else [".metadata"]
    parts = [read_file(folder / name, Destination()).root for name in names]
    with parsing(folder):
        described = {k: v for part in parts for k, v in part.state_dict_metadata.items()}
        limits.check(len(described), limits.KEYS_IN_AN_INDEX, "keys")
        pieces: dict[tuple[Any, ...], Any] = {}
        for index, where in (each for part in parts for each in part.storage_data.items()):
            if attributes(where).get("transform_descriptors"):
                raise FormatError("An extension has encoded its shards. Save it without one.")
            if not (isinstance(where.relative_path, str) and isinstance(index.fqn, str)):
                raise ValueError("a piece of a tensor has no name")
            check_shape(offsets := attributes(index).get("offset") or ())
            # Every rank writes what is replicated. The first rank's copy is taken.
            pieces.setdefault((index.fqn, *offsets), where)
        files = files_within(folder, {where.relative_path for where in pieces.values()})
        values = _allocate(described, sum(file.stat().st_size for file in files.values()), to)
        unfilled = {name: tensor.numel() for name, tensor in values.items()}
    for (name, *offsets), where in pieces.items():
        with parsing(path := files[where.relative_path]):
            file = map_file(path, to.wants_data, where.offset, where.length)
            if name in unfilled:
                piece = read_mapped(file, Destination(values[name].device, mmap=True)).root
                unfilled[name] -= _fill(values[name], offsets, piece)
            else:
                values[name] = read_mapped(file, to).root
    with parsing(folder):
        for name, count in unfilled.items():
            if count:
                raise FormatError(f"The pieces of {name!r} do not add up to its shape. {_COPY_ALL}")
            values[name] = to.tensor(values[name])
        # The planner has flattened the state dict, and noted the paths in their own order.
        paths = {k: v for x in parts for k, v in (attributes(x).get("planner_data") or {}).items()}
        ordered = (name for name in paths | described if name in described)
        root = _nested([(paths.get(name, (name,)), values[name]) for name in ordered])
    return RawCheckpoint("distributed", root)


def _allocate(described: dict[str, Any], size: int, to: Destination) -> dict[str, Any]:
    tensors, device = {}, "cpu" if to.wants_data else "meta"
    for name, each in described.items():
        if "chunks" in attributes(each):
            check_shape(each.size)
            dtype = state["dtype"] if isinstance(state := each.properties.state, dict) else state[0]
            if (size := size - math.prod(each.size) * dtype.itemsize) < 0:
                raise FormatError(f"Its tensors need more bytes than its shards have. {_COPY_ALL}")
            tensors[name] = torch.zeros(each.size, dtype=dtype, device=device)
    return tensors


def _fill(whole: Tensor, offsets: list[int], piece: Tensor) -> int:
    if piece.numel():
        for dimension, (offset, size) in enumerate(zip(offsets, piece.shape, strict=True)):
            whole = whole.narrow(dimension, offset, size)
        whole.copy_(piece.view_as(whole))
    return piece.numel()


def _nested(flat: list[tuple[Any, Any]], depth: int = 0) -> Any:
    """From paths and values. In a path, a number is a place in a list."""
    if len(flat) == 1 and len(flat[0][0]) == depth:
        return flat[0][1]
    groups: dict[Any, list[tuple[Any, Any]]] = {}
    for path, value in flat:
        if not isinstance(path[depth], str | int):
            raise ValueError("a value has no name")
        groups.setdefault(path[depth], []).append((path, value))
    node = {step: _nested(group, depth + 1) for step, group in groups.items()}
    is_list = depth and set(node) == set(range(len(node)))
    return [node[place] for place in range(len(node))] if is_list else node
