"""Files: their errors, and writing so that a crash or a full disk leaves the old one whole."""

import contextlib
import errno
import os
import platform
import re
import shutil
import stat
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pyhookext.errors import Error
from pyhookext.text import printable

# A write in progress has a locked file of this name, and its data in a folder beside that.
_LOCK_NAME = re.compile(r"\..*\.(?P<host>[0-9a-f]{4})[0-9a-f]{8}\.tmp", re.DOTALL)
# Some network file systems do not show one machine the locks of another.
_OTHER_HOST_SECONDS = 3600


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
    # Renaming would not ask the file for permission.
    if target.exists() and not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "it is read-only", os.fspath(path))
    clear_leftovers(target.parent)
    with _private_folder(target) as folder:
        temporary = folder / "data"
        temporary.touch()
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        _flush(temporary, os.O_RDWR)
        temporary.chmod(mode)
        temporary.replace(target)
    # Not every system can flush a folder.
    with contextlib.suppress(OSError):
        _flush(target.parent, os.O_RDONLY)


def clear_leftovers(folder: Path) -> None:
    """Remove what killed writes left in `folder`. One that still runs holds its lock."""
    with contextlib.suppress(OSError):
        for found in filter(None, map(_LOCK_NAME.fullmatch, os.listdir(folder))):
            path = folder / found[0]
            with contextlib.suppress(OSError), path.open("r+b") as file:
                is_old = time.time() - path.stat().st_mtime > _OTHER_HOST_SECONDS
                if (is_old or found["host"] == _host()) and _lock(file, wait=False):
                    _remove_with_data(path)


@contextlib.contextmanager
def _private_folder(target: Path) -> Iterator[Path]:
    """A folder, because some writers make temporary files of their own."""
    path = target.with_name(f".{target.name[:40]}.{_host()}{os.urandom(4).hex()}.tmp")
    try:
        with path.open("xb") as file:
            _lock(file, wait=True)
            path.with_suffix(".data").mkdir(0o700)
            yield path.with_suffix(".data")
    except OSError as error:
        if error.filename == str(path):
            error.filename = str(target)
        raise
    finally:
        with contextlib.suppress(OSError):
            _remove_with_data(path)


def _remove_with_data(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(".data"), ignore_errors=True)
    lock.unlink()


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())) % 2**16:04x}"


def _lock(file: IO[bytes], *, wait: bool) -> bool:
    """False if another holds it, or if the system has no locks."""
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        return True
    return False


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
