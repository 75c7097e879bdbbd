"""Files: their errors, and writing so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from pyhookext.errors import Error
from pyhookext.text import printable


class FileError(Error, OSError):
    """The system could not read or write a file."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder is not there."""


@contextlib.contextmanager
def file_errors(action: str, name: object) -> Iterator[None]:
    """Turn the system's errors into ours, with their `errno`."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        reason = error.strerror or str(error)
        advice = "Check the path." if missing else "Check the path, its permissions and the disk."
        ours = (MissingFileError if missing else FileError)(
            printable(f"Cannot {action} {name}: {reason}. {advice}")
        )
        ours.errno = error.errno
        raise ours from error


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file that takes the place of `path` if the block succeeds.

        with replacing("run.json") as temporary:
            temporary.write_text(text)

    A link is written through. A file that exists keeps its mode; a new one follows the umask.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        # Renaming would put a plain file in the place of a device such as /dev/null.
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"{path} is not a regular file")
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    try:
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        temporary.chmod(mode | stat.S_IRUSR | stat.S_IWUSR)
        yield temporary
        _flush(temporary, os.O_RDWR)
        # Again, because some writers replace the file that they are given.
        temporary.chmod(mode)
        temporary.replace(target)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    # Not every system can flush a folder.
    with contextlib.suppress(OSError):
        _flush(target.parent, os.O_RDONLY)


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
