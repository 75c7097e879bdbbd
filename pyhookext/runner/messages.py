"""What the runner says, and how it keeps its own failures from the script."""

import contextlib
import functools
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from pyhookext.errors import Error, type_name
from pyhookext.text import printable

WORKERS = (
    "Workers that a script forks or spawns are not watched. Start each one with `torchrun "
    "--nproc-per-node N -m pyhookext run SCRIPT` or `pyhookext run SCRIPT`, or call "
    "hx.watch(model, optimizer=optimizer, log=folder) in the worker."
)


def say(message: str, *blocks: str) -> None:
    """On the real standard error: the script may have replaced or closed `sys.stderr`."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        stream: Any = sys.__stderr__
        stream.write("\n".join([f"pyhookext: {printable(message)}", *blocks, ""]))
        stream.flush()


def cause(error: Exception) -> str:
    if isinstance(error, Error | OSError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type_name(error)}: {error} ({place.filename}, line {place.lineno})."


def say_failure(error: Exception) -> None:
    say(f"failed, which does not affect the script. {cause(error)}")


def shielded(
    function: Callable[..., Any], on_failure: Callable[[Exception], None] = say_failure
) -> Callable[..., Any]:
    """`function`, which hands its errors to `on_failure` and then returns None."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if _is_from_signal_handler(error):
                raise
            on_failure(error)
            return None

    return call


def _is_from_signal_handler(error: Exception) -> bool:
    """Such as a script's timeout, which may go off while our code runs."""
    handlers = {getattr(signal.getsignal(x), "__code__", None) for x in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
