"""Tells whether a log's writer lives, with no lock that a network file system would break.

A writer keeps a marker file. Its own host asks the system about the process. Any other goes by the
marker's time, which the writer renews.
"""

import contextlib
import json
import os
import platform
import time
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pyhookext.errors import InvalidValueError
from pyhookext.text import printable

# A writer is "silent" if it cannot be asked about and has not renewed its marker for so long.
State: TypeAlias = Literal["closed", "running", "killed", "silent"]
SILENCE_SECONDS = 30.0


def mark(running: Path) -> None:
    try:
        file = running.open("x", encoding="ascii")
    except FileExistsError:
        raise _in_use(running, "another process has just started to write there") from None
    try:
        with file:
            json.dump(
                {**_here(running), "pid": os.getpid(), "started": _started(os.getpid())}, file
            )
    except OSError:
        running.unlink()
        raise


def renew(running: Path) -> None:
    with contextlib.suppress(OSError, InvalidValueError):
        os.utime(running) if running.exists() else mark(running)


def state_of(running: Path | None) -> State:
    if running is None or (found := _read(running)) is None:
        return "killed"
    marker, renewed = found
    if _is_from_here(marker, running):
        return "running" if _started(marker["pid"]) in ("", marker.get("started")) else "killed"
    return "running" if time.time() - renewed < SILENCE_SECONDS else "silent"


def refuse_if_alive(running: Path) -> None:
    """A job that was moved to another host a moment ago waits here until the old one is silent."""
    if (first := _read(running)) is None or state_of(running) != "running":
        return
    marker = first[0]
    if _is_from_here(marker, running):
        if marker["pid"] == os.getpid():
            raise _in_use(running, "a monitor of this process still writes there", "Close that one")
        raise _in_use(running, f"process {marker['pid']} still writes there")
    # The other host's clock may be ahead.
    deadline = time.monotonic() + SILENCE_SECONDS
    while state_of(running) == "running" and time.monotonic() < deadline:
        time.sleep(0.1)
        if _read(running) not in (first, None):
            raise _in_use(running, f"a run on {marker.get('host')!r} still writes there")


def _in_use(running: Path, sign: str, fix: str = "Let it end") -> InvalidValueError:
    return InvalidValueError(
        printable(
            f"Expected no other live run in {running.parent}, but {sign}. {fix}, or choose "
            "another folder."
        )
    )


def _read(running: Path) -> tuple[dict[str, Any], float] | None:
    """With its time. Only opening a file makes NFS look again."""
    try:
        with running.open("rb") as file:
            text, renewed = file.read(), os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return None
    try:
        return dict(json.loads(text)), renewed
    except (ValueError, TypeError):
        return {}, renewed


def _is_from_here(marker: dict[str, Any], running: Path) -> bool:
    return isinstance(marker.get("pid"), int) and _here(running).items() <= marker.items()


def _here(running: Path) -> dict[str, Any]:
    """Process numbers start anew with each boot and container. Nobody writes to a folder's copy."""
    here: dict[str, Any] = {"host": platform.node(), "folder": str(running.parent)}
    with contextlib.suppress(OSError):
        here["boot"] = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        here["namespace"] = os.readlink("/proc/self/ns/pid")
    return here


def _started(pid: int) -> str | None:
    """Tells a process from a later one with its number. None if dead, and empty if hidden."""
    try:
        with contextlib.suppress(PermissionError):
            os.kill(pid, 0)
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (ProcessLookupError, OverflowError):
        return None
    except OSError:
        return ""
    return None if fields[0] in (b"Z", b"X") else fields[19].decode()
