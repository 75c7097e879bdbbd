"""What can go wrong with a checkpoint."""

import contextlib
from collections.abc import Collection, Iterator
from itertools import islice

from pyhookext.errors import Error, InvalidValueError, NoDataError
from pyhookext.text import printable


class FormatError(InvalidValueError):
    """A file is no checkpoint, is damaged, or is past a limit."""


class MismatchError(InvalidValueError, RuntimeError):
    """The weights do not fit the model. Torch raises a RuntimeError for this."""


class ChoiceError(NoDataError, ValueError):
    """`key` names nothing in the file."""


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


def listed(names: Collection[object], most: int = 8) -> str:
    shown = ", ".join(repr(str(name)[:200]) for name in islice(names, most))
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
