"""The logs that this process is writing, and what SIGTERM and `fork` do to them."""

import os
import signal
import threading
from pathlib import Path
from types import FrameType
from typing import Any, Protocol


class OpenLog(Protocol):
    folder: Path

    def flush(self) -> bool:
        """Write all that has been seen. False if the log is in the middle of taking a step."""

    def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked process: leave the files to the parent."""


_logs: list[OpenLog] = []


def add(log: OpenLog) -> None:
    _logs.append(log)
    current = signal.getsignal(signal.SIGTERM)
    # None is a handler that Python did not install, and so cannot call.
    if _on_main_thread() and current not in (None, signal.SIG_IGN) and not _installed():
        signal.signal(signal.SIGTERM, _Handler(current))


def remove(log: OpenLog) -> None:
    _logs.remove(log)
    _restore_handler()


def flush(folder: Path) -> None:
    for log in list(_logs):
        if log.folder == folder:
            log.flush()


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not all(log.flush() for log in list(_logs)):
            # The signal has interrupted the log itself, which must get on first.
            threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
        elif callable(self.previous):
            self.previous(number, frame)
        # A later handler that calls this one, as Lightning's does, decides by itself whether to
        # end. The first process of a container ignores a signal that it does not handle.
        elif _installed() is self and os.getpid() != 1:
            for log in list(_logs):
                log.close()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _installed() -> _Handler | None:
    handler = signal.getsignal(signal.SIGTERM)
    return handler if isinstance(handler, _Handler) else None


def _restore_handler() -> None:
    if not _logs and _on_main_thread() and (handler := _installed()):
        signal.signal(signal.SIGTERM, handler.previous)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _after_fork() -> None:
    while _logs:
        _logs.pop().disown()
    _restore_handler()


os.register_at_fork(after_in_child=_after_fork)
