"""What can go wrong with a checkpoint."""

import contextlib
from collections.abc import Iterator

import torch

from pyhookext.errors import Error, InvalidValueError, NoDataError
from pyhookext.text import printable


class FormatError(InvalidValueError):
    """A file is no checkpoint, is damaged, or is past a limit."""


class MismatchError(InvalidValueError, RuntimeError):
    """The weights do not fit the model. Torch raises a RuntimeError for this."""


class ChoiceError(NoDataError, ValueError):
    """`key` names nothing in the file."""


@contextlib.contextmanager
def parsing(name: object) -> Iterator[None]:
    """Say which file an error is about. Damage can make a parser fail in any way at all."""
    try:
        yield
    except FormatError as error:
        raise FormatError(printable(f"Cannot read {name}. {error}")) from error.__cause__
    except RecursionError:
        raise FormatError(printable(f"Cannot read {name}. Its nesting is past a limit.")) from None
    except (Error, ImportError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        plainly = isinstance(error, EOFError | ValueError) and str(error)
        reason = (plainly or f"{type(error).__name__}: {error}")[:200]
        problem = f"The file is damaged or cut off (truncated): {reason}."
        raise FormatError(
            printable(f"Cannot read {name}. {problem} Download or copy it again.")
        ) from error
