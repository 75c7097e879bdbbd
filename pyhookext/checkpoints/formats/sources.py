"""Whatever a user may pass as a checkpoint: a file, a shard index, a folder or a file object."""

import io
import json
import os
import re
from collections import OrderedDict
from pathlib import Path
from typing import IO

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import FormatError, parsing
from pyhookext.checkpoints.formats.destination import Destination, RawCheckpoint
from pyhookext.checkpoints.formats.distributed import METADATA_NAME, read_distributed
from pyhookext.checkpoints.formats.mapped_files import map_bytes
from pyhookext.checkpoints.formats.single_files import files_within, read_file, read_mapped
from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.files import file_errors
from pyhookext.text import listed

Source = str | os.PathLike[str] | IO[bytes]

# In the order that Hugging Face's libraries prefer them.
_USUAL_NAMES = [
    f"{name}{index}"
    for name in (
        *("model.safetensors", "pytorch_model.bin"),
        *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
        *("adapter_model.safetensors", "adapter_model.bin"),
    )
    for index in ("", ".index.json")
]
_WEIGHTS_NAME = re.compile(r"[^.].*\.(safetensors|bin|pt|pth|th|ckpt|tar|jit|pkl)", re.IGNORECASE)


def read_source(source: Source, destination: Destination) -> RawCheckpoint:
    name = source_name(source)
    if isinstance(source, str | os.PathLike):
        with file_errors("read", name):
            return _read_path(Path(os.path.expanduser(source)), destination)
    if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
        raise InvalidTypeError(
            "Expected a checkpoint's path or folder, or a file opened with 'rb', but found "
            f"{type_name(source)}. Wrap bytes in io.BytesIO; of a model, pass its state_dict()."
        )
    with file_errors("read", name):
        data = source.read()
    with parsing(name):
        if not data and source.seekable() and source.tell():
            raise FormatError("It stands at its end. Call seek(0) first.")
        file, data = map_bytes(data), b""
        return read_mapped(file, destination)


def source_name(source: object) -> str:
    is_path = isinstance(source, str | os.PathLike)
    return str(source if is_path else getattr(source, "name", "the file object"))


def _read_path(path: Path, destination: Destination) -> RawCheckpoint:
    path = _choose(path) if path.is_dir() else path
    if METADATA_NAME.fullmatch(path.name):
        return read_distributed(path.parent, destination)
    if path.suffix == ".distcp":
        raise FormatError(f"{str(path)!r} is one rank's part of a checkpoint. Pass its folder.")
    if path.is_file():
        with path.open("rb") as file:
            # A safetensors file can start with a brace too, but zeros follow it.
            if re.fullmatch(rb'(\xef\xbb\xbf)?\s*\{\s*"[^\0]*', file.read(64)):
                return _read_index(path, destination)
    return read_file(path, destination)


def _choose(folder: Path) -> Path:
    names = sorted(os.listdir(folder))
    for name in (*filter(METADATA_NAME.fullmatch, names), *_USUAL_NAMES):
        if name in names:
            return folder / name
    found = [name for name in names if name.endswith(".index.json")]
    found = found or list(filter(_WEIGHTS_NAME.fullmatch, names))
    if any(name.endswith(".distcp") for name in names):
        problem = "shards without their '.metadata'. Copy that hidden file too"
    elif any(re.search(r"-\d+-of-\d+\.", name) for name in found):
        problem = f"shards without their index: {listed(found, 3)}. Get the '.index.json' too"
    elif len(found) == 1:
        return folder / found[0]
    elif found:
        problem = f"several: {listed(found)}. Pass the one that you want"
    else:
        problem = f"only {listed(names)}. Pass the file itself" if names else "it empty"
    raise FormatError(f"Expected one checkpoint in {str(folder)!r}, but found {problem}.")


def _read_index(path: Path, destination: Destination) -> RawCheckpoint:
    """As Hugging Face writes it."""
    with parsing(path):
        limits.check(path.stat().st_size, 2 * limits.HEADER_BYTES, "bytes of index")
        limits.check((text := path.read_bytes()).count(b":"), limits.KEYS_IN_AN_INDEX, "keys")
        homes = (index := json.loads(text)).get("weight_map")
        if not isinstance(homes, dict) or not all(isinstance(f, str) for f in homes.values()):
            raise FormatError(
                "Expected a shard index with a 'weight_map', but found JSON with "
                f"{listed(index, 4)}. Pass the weights file, or the folder that holds it."
            )
        files = files_within(path.parent, set(homes.values()))
    shards = {name: read_file(file, destination) for name, file in files.items()}
    for key, name in homes.items():
        if not isinstance(shards[name].root, dict) or key not in shards[name].root:
            raise FormatError(
                f"The index {str(path)!r} places {key!r} in {name!r}, which does not hold it. "
                "Get the index and all the shards again, from the same version."
            )
    kinds = " and ".join(sorted({shard.format for shard in shards.values()}))
    weights = OrderedDict((key, shards[name].root[key]) for key, name in homes.items())
    return RawCheckpoint(f"sharded {kinds}", weights)
