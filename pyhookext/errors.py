"""The library's errors and its one warning."""

import difflib
import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class Error(Exception):
    """The base of every error that pyhookext raises."""


class InvalidValueError(Error, ValueError):
    """An argument has the right type but cannot be used."""


class InvalidTypeError(Error, TypeError):
    """An argument has the wrong type."""


class NoDataError(Error, KeyError):
    """A site has nothing to read."""

    def __str__(self) -> str:
        # KeyError would quote the whole message.
        return Exception.__str__(self)


class UnsupportedError(Error, RuntimeError):
    """The request cannot be met on this model or machine."""


class Notice(UserWarning):
    """Something was skipped, or takes a slow path."""


def notify(message: str) -> None:
    """A warning at the user's own line: the innermost one outside this library and torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and _package_of(frame) in ("pyhookext", "torch", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Notice, stacklevel=level)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def warn_without_raising(message: str) -> None:
    """Not even `-W error` may turn a remark about a run into a lost run."""
    try:
        notify(message)
    except Notice as notice:
        warnings.showwarning(notice, Notice, __file__, 0)


def suggestion(wanted: str, known: Iterable[str]) -> str:
    """A sentence that lists the names closest to `wanted`."""
    closest = difflib.get_close_matches(wanted, list(known), n=4, cutoff=0)
    return f"The closest names are {', '.join(map(repr, closest))}." if closest else ""


def type_name(value: object) -> str:
    return type(value).__name__


def leave_out_this_frame(error: BaseException) -> None:
    """For a wrapper that is about to raise it again, and has no place in the user's traceback."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
