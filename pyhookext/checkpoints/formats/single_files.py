"""One file, known by its content and never by its name."""

import codecs
import os
import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from pyhookext.checkpoints.errors import FormatError, parsing
from pyhookext.checkpoints.formats.destination import Destination, RawCheckpoint
from pyhookext.checkpoints.formats.mapped_files import MappedFile, map_file
from pyhookext.checkpoints.formats.plain_data import Simplifier
from pyhookext.checkpoints.formats.safetensors_files import read_safetensors
from pyhookext.checkpoints.formats.torch_files import read_pickle, read_tar, read_zip
from pyhookext.files import MissingFileError, file_errors
from pyhookext.text import counted, listed

_UNPACK = "Unpack it first."
_EXPORT = "Export its weights to safetensors with the library that made it."
_LFS_PULL = "Run `git lfs install && git lfs pull` in its repository to get the real file."
_RAW_LINK = "The download saved a page about the file, or an error. Use the raw or direct link."
_OTHER_THINGS = (
    (rb"version https://git-lfs|version https://hawser", "a Git LFS pointer", _LFS_PULL),
    (rb"/annex/objects/", "a git-annex pointer", "Run `git annex get` on it."),
    (rb"(?i)\s*<(!doctype|html|head|body|meta|script|title|\?xml|!--)", "a web page", _RAW_LINK),
    (rb"PK\x05\x06", "an empty zip archive", "Save or get it again."),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"BZh\d", "a bzip2 archive", _UNPACK),
    (rb"\xfd7zXZ", "an xz archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!", "a 7z or RAR archive", _UNPACK),
    (rb"\x89HDF", "an HDF5 file, as Keras writes", _EXPORT),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb"\x93NUMPY", "a single NumPy array", "Open it with numpy.load."),
    (rb"\x08[\x01-\x1f][\x12\x3a]", "what looks like an ONNX model", _EXPORT),
    (rb"\0{64}", "a file that starts with zeros", "The download did not finish. Get it again."),
)
# Protocols 0 and 1 have no header, but begin with torch's magic number, a dict or a class.
_PICKLE = rb"\x80[\x02-\x05]|L119547037146038801333356L|\(dp\d|\}q|c[\w.]+\n\w+\n[pq]"
_TAR = rb"(?s).{257}ustar"


def read_file(path: Path, destination: Destination) -> RawCheckpoint:
    with file_errors("read", path), parsing(path):
        return read_mapped(map_file(path, destination.wants_data), destination, path)


def read_mapped(file: MappedFile, to: Destination, path: Path | None = None) -> RawCheckpoint:
    head = file[file.tell() : file.tell() + 512]
    # First, since the length that it starts with can look like anything else.
    if head[5:9] == b"\0\0\0{" or head[8:10] == b'{"':
        return read_safetensors(file, path, to)
    for pattern, read in (b"PK\3\4", read_zip), (_PICKLE, read_pickle), (_TAR, read_tar):
        if re.match(pattern, head):
            raw = read(file, to)
            return RawCheckpoint(raw.format, Simplifier(to, len(file))(raw.root))
    head = head.removeprefix(codecs.BOM_UTF8)
    for pattern, what, advice in _OTHER_THINGS:
        if re.match(pattern, head):
            raise FormatError(f"Expected a checkpoint, but found {what}. {advice}")
    raise FormatError(
        f"Expected a torch or safetensors file, but found {len(file):,} bytes that begin with "
        f"{head[:48]!r}. Check that this is the right file, and that it is not cut off or damaged."
    )


def files_within(folder: Path, names: Collection[str]) -> dict[str, Path]:
    """The files that an index names. Links are followed: Hugging Face's cache is made of them."""
    for name in names:
        # Windows's rules know both separators, and drives.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise FormatError(
                f"Expected its shards to be in its own folder, but {name!r} points outside it. "
                "Put the shards beside the index, and name them by file name alone."
            )
    if missing := [name for name in sorted(names) if not os.path.isfile(folder / name)]:
        raise MissingFileError(
            f"Expected {counted(len(names), 'shard')} in {str(folder)!r}, but these are missing: "
            f"{listed(missing)}. Download or copy them there."
        )
    return {name: folder / name for name in sorted(names)}
