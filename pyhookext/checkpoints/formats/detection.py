"""One file, known by its content and never by its name."""

import codecs
import re
from pathlib import Path

from pyhookext.checkpoints.errors import FormatError, parsing
from pyhookext.checkpoints.formats.destination import Destination, RawCheckpoint
from pyhookext.checkpoints.formats.safetensors_files import read_safetensors
from pyhookext.checkpoints.formats.streams import map_file
from pyhookext.checkpoints.formats.torch_files import read_pickle, read_tar, read_zip
from pyhookext.files import file_errors

_AGAIN = "Download or copy it again."
_UNPACK = "Unpack it first."
_EXPORT = "Export its weights to safetensors with the library that made it."
_OTHER_THINGS = (
    (rb"\Z", "an empty file", f"The save or download did not finish. {_AGAIN}"),
    (
        rb"version https://git-lfs|version https://hawser",
        "a Git LFS pointer",
        "Run `git lfs install && git lfs pull` in its repository to get the real file.",
    ),
    (rb"/annex/objects/", "a git-annex pointer", "Run `git annex get` on it."),
    (
        rb"(?i)\s*<(!doctype|html|head|body|meta|script|title|\?xml|!--)",
        "a web page (HTML)",
        "The download saved a page about the file, or an error. Use the raw or direct link.",
    ),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"BZh\d", "a bzip2 archive", _UNPACK),
    (rb"\xfd7zXZ", "an xz archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!", "a 7z or RAR archive", _UNPACK),
    (rb"\x89HDF", "an HDF5 file, as Keras writes", _EXPORT),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb"\x93NUMPY", "a single NumPy array", "Open it with numpy.load."),
    (rb"\x08[\x01-\x1f][\x12\x3a]", "what looks like an ONNX model", _EXPORT),
    (rb"\0{64}", "a file that starts with zeros", f"The download did not finish. {_AGAIN}"),
)
# Protocols 0 and 1 have no header, but begin with torch's magic number, a dict or a class.
_PICKLE = rb"\x80[\x02-\x05]|L119547037146038801333356L|\(dp\d|\}q|c[\w.]+\n\w+\n[pq]"


def read_file(path: Path, destination: Destination) -> RawCheckpoint:
    with file_errors("read", path):
        data = map_file(path, for_tensors=destination.wants_data)
    with parsing(path):
        return read_bytes(data, destination, path)


def read_bytes(
    data: memoryview, destination: Destination, path: Path | None = None
) -> RawCheckpoint:
    head = data[:512].tobytes()
    # First, since the length that it starts with can look like anything else.
    if head[5:9] == b"\0\0\0{" or head[8:10] == b'{"':
        return read_safetensors(data, path, destination)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return read_zip(data, destination)
    if re.match(_PICKLE, head):
        return read_pickle(data, destination)
    if head[257:262] == b"ustar":
        return read_tar(data, destination)
    head = head.removeprefix(codecs.BOM_UTF8)
    for pattern, what, advice in _OTHER_THINGS:
        if re.match(pattern, head):
            raise FormatError(f"Expected a checkpoint, but found {what}. {advice}")
    raise FormatError(
        f"Expected a torch or safetensors file, but found {len(data):,} bytes that begin with "
        f"{head[:48]!r}. Check that this is the right file, and that it is not cut off or damaged."
    )
