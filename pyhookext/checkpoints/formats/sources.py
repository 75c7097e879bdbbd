"""Whatever a user may pass as a checkpoint: a file, a folder or a file object."""

import io
import os
import re
from pathlib import Path
from typing import IO

from pyhookext.checkpoints.errors import FormatError, parsing
from pyhookext.checkpoints.formats.destination import Destination, RawCheckpoint
from pyhookext.checkpoints.formats.detection import read_bytes, read_file
from pyhookext.checkpoints.formats.distributed import METADATA_NAME, read_distributed
from pyhookext.checkpoints.formats.sharded import read_index
from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.files import file_errors
from pyhookext.text import listed

Source = str | os.PathLike[str] | IO[bytes]

# In the order that Hugging Face's libraries prefer them.
_USUAL_NAMES = [
    f"{name}{index}"
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
        "adapter_model.safetensors",
        "adapter_model.bin",
    )
    for index in ("", ".index.json")
]
_WEIGHTS_NAME = re.compile(r"[^.].*\.(safetensors|bin|pt|pth|th|ckpt|tar|jit|pkl)", re.IGNORECASE)
_SHARD_NAME = re.compile(r"-\d+-of-\d+\.")


def read_source(source: Source, destination: Destination) -> RawCheckpoint:
    if isinstance(source, str | os.PathLike):
        with file_errors("read", source):
            return _read_path(Path(os.path.expanduser(source)), destination)
    if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
        raise InvalidTypeError(
            "Expected a checkpoint's path or folder, or a file opened with 'rb', but found "
            f"{type_name(source)}. Wrap bytes in io.BytesIO; of a model, pass its state_dict()."
        )
    name = source_name(source)
    with file_errors("read", name):
        data = bytearray(source.read())
    if not data and source.seekable() and source.tell():
        raise FormatError(f"Cannot read {name}: it stands at its end. Call seek(0) first.")
    with parsing(name):
        return read_bytes(memoryview(data), destination)


def source_name(source: object) -> str:
    is_path = isinstance(source, str | os.PathLike)
    return str(source if is_path else getattr(source, "name", "the file object"))


def _read_path(path: Path, destination: Destination) -> RawCheckpoint:
    if path.is_dir():
        path = _choose(path)
    if METADATA_NAME.fullmatch(path.name):
        return read_distributed(path.parent, destination)
    if path.suffix == ".distcp":
        raise FormatError(
            f"{str(path)!r} is one rank's part of a distributed checkpoint. Pass its folder."
        )
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(64)
        # A safetensors file can start with a brace too, but zeros follow it.
        if re.fullmatch(rb'(\xef\xbb\xbf)?\s*\{\s*"[^\0]*', head):
            return read_index(path, destination)
    return read_file(path, destination)


def _choose(folder: Path) -> Path:
    names = sorted(entry.name for entry in folder.iterdir())
    for name in (*filter(METADATA_NAME.fullmatch, names), *_USUAL_NAMES):
        if name in names:
            return folder / name
    found = [name for name in names if name.endswith(".index.json")]
    found = found or [name for name in names if _WEIGHTS_NAME.fullmatch(name)]
    if any(name.endswith(".distcp") for name in names):
        problem = "shards without their '.metadata'. Copy that hidden file too"
    elif any(map(_SHARD_NAME.search, found)):
        problem = f"shards without their index: {listed(found, 3)}. Get the '.index.json' too"
    elif len(found) == 1:
        return folder / found[0]
    elif found:
        problem = f"several: {listed(found)}. Pass the one that you want"
    else:
        problem = f"only {listed(names)}. Pass the file itself" if names else "it empty"
    raise FormatError(
        f"Expected one checkpoint in the folder {str(folder)!r}, but found {problem}."
    )
