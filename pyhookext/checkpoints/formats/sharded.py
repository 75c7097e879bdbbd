"""An index, as Hugging Face writes, and the shards that it names."""

import json
import os
from collections import OrderedDict
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from pyhookext.checkpoints import limits
from pyhookext.checkpoints.errors import FormatError, parsing
from pyhookext.checkpoints.formats.destination import Destination, RawCheckpoint
from pyhookext.checkpoints.formats.detection import read_file
from pyhookext.files import MissingFileError
from pyhookext.text import counted, listed


def read_index(path: Path, destination: Destination) -> RawCheckpoint:
    with parsing(path):
        limits.check(path.stat().st_size, 2 * limits.HEADER_BYTES, "bytes of index")
        text = path.read_bytes()
        limits.check(text.count(b":"), limits.KEYS_IN_AN_INDEX, "keys")
        index = json.loads(text)
        homes = index.get("weight_map")
        if not isinstance(homes, dict) or not all(isinstance(f, str) for f in homes.values()):
            raise FormatError(
                "Expected a shard index with a 'weight_map', but found JSON with "
                f"{listed(index, 4)}. Pass the weights file, or the folder that holds it."
            )
        files = files_within(path.parent, set(homes.values()))
    shards = {name: read_file(file, destination) for name, file in files.items()}
    weights = OrderedDict()
    with parsing(path):
        for key, name in homes.items():
            if not isinstance(shards[name].root, dict) or key not in shards[name].root:
                raise FormatError(
                    f"The index places {key!r} in {name!r}, which does not hold it. "
                    "Get the index and all the shards again, from the same version."
                )
            weights[key] = shards[name].root[key]
    kinds = " and ".join(sorted({shard.format for shard in shards.values()}))
    return RawCheckpoint(f"sharded {kinds}", weights)


def files_within(folder: Path, names: Collection[str]) -> dict[str, Path]:
    """The files that an index names. Links are followed: Hugging Face's cache is made of them."""
    for name in names:
        # Windows's rules know both separators, and drives.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise FormatError(
                f"Expected its shards to be in its own folder, but {name!r} points outside it. "
                "Put the shards beside the index, and name them by file name alone."
            )
    files = {name: folder / name for name in sorted(names)}
    if missing := [name for name, file in files.items() if not os.path.isfile(file)]:
        raise MissingFileError(
            f"Expected {counted(len(files), 'shard')} in {str(folder)!r}, but these are missing: "
            f"{listed(missing)}. Download or copy them there."
        )
    return files
