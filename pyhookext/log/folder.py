"""The names in a log's folder, and who may write there. docs/runs.md describes the format."""

import contextlib
import json
import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pyhookext.errors import InvalidValueError
from pyhookext.text import listed, printable

_NAME = re.compile(
    r"attempt(\d+)-rank(\d+)of(\d+)(?:-(\d+|channels)\.safetensors|\.(running|partial))", re.ASCII
)
# What a run leaves beside its log, and what a file system does.
_COMPANIONS = ("report.html", "incidents", "lost+found")


class Writer(NamedTuple):
    """One process in one attempt at a run. No other writes its files."""

    attempt: int
    rank: int
    ranks: int

    def __str__(self) -> str:
        return f"attempt{self.attempt}-rank{self.rank}of{self.ranks}"

    def segment(self, number: int) -> str:
        return f"{self}-{number:06}.safetensors"

    def follows(self, other: "Writer") -> bool:
        """Ranks never agree on a number, so each goes by what cannot be of its own launch."""
        unrelated = self.rank == other.rank or self.ranks != other.ranks
        return unrelated and self.attempt > other.attempt


@dataclass
class WriterFiles:
    segments: dict[int, Path] = field(default_factory=dict)
    channels: Path | None = None
    # It is there from the start until the log is closed.
    running: Path | None = None
    partial: Path | None = None


def writers_in(folder: Path) -> dict[Writer, WriterFiles]:
    """Oldest first."""
    found: dict[Writer, WriterFiles] = {}
    for match in filter(None, map(_NAME.fullmatch, os.listdir(folder))):
        files = found.setdefault(Writer(*map(int, match.groups()[:3])), WriterFiles())
        if (kind := match[4] or match[5]).isdigit():
            files.segments[int(kind)] = folder / match[0]
        else:
            setattr(files, kind, folder / match[0])
    return dict(sorted(found.items()))


def logs_inside(folder: Path) -> list[Path]:
    """The subfolders that hold a log."""
    found = []
    for each in sorted(folder.iterdir()):
        with contextlib.suppress(OSError):
            found += [each] if writers_in(each) else []
    return found


def next_writer(folder: Path, rank: int, ranks: int) -> tuple[Writer, bool]:
    """Who comes next, and whether it follows any steps. Refuses a folder that is not free."""
    entries = [x for x in sorted(os.listdir(folder)) if x[0] != "." and x not in _COMPANIONS]
    writers = writers_in(folder)
    if entries and not any(map(_NAME.fullmatch, entries)):
        raise InvalidValueError(
            f"Expected a new folder or a run's log, but {printable(str(folder))} holds "
            f"{listed(entries, 4)}. Give the log a folder of its own."
        )
    last = Writer(max((each.attempt for each in writers), default=0) + 1, rank, ranks)
    earlier = {each: files for each, files in writers.items() if last.follows(each)}
    for files in earlier.values():
        _refuse_if_alive(files.running)
    for files in earlier.values():
        for leftover in filter(None, (files.running, files.partial)):
            leftover.unlink(missing_ok=True)
    attempt = max((each.attempt for each in earlier), default=0) + 1
    return Writer(attempt, rank, ranks), any(each.segments for each in earlier.values())


def mark_as_running(folder: Path, writer: Writer) -> None:
    path = folder / f"{writer}.running"
    try:
        file = path.open("x", encoding="ascii")
    except FileExistsError:
        raise _in_use(path, "another process has just started to write there") from None
    try:
        with file:
            json.dump({**_this_host(), "pid": os.getpid(), "started": _started(os.getpid())}, file)
    except OSError:
        path.unlink()
        raise


def state_of(running: Path | None) -> Literal["closed", "running", "killed", "elsewhere"]:
    """Only the host of a process can tell whether it lives."""
    marker, here = _marker(running), _this_host()
    if marker is None:
        return "closed"
    if marker.get("host") != here["host"] or not isinstance(marker.get("pid"), int):
        return "elsewhere"
    if marker.get("boot") != here["boot"]:
        return "killed"
    if marker.get("namespace") != here["namespace"]:
        return "elsewhere"
    return "running" if _started(marker["pid"]) in ("", marker.get("started")) else "killed"


def _refuse_if_alive(running: Path | None) -> None:
    state, marker = state_of(running), _marker(running)
    if running is None or marker is None:
        return
    if state == "running" and marker["pid"] == os.getpid():
        raise _in_use(running, "a monitor of this process still writes there", "Close that one")
    if state == "running":
        raise _in_use(running, f"process {marker['pid']} still writes there")
    if state == "elsewhere":
        raise _in_use(
            running,
            f"a run on {marker.get('host', 'another host')!r} has not closed it, and this host "
            "cannot tell whether that run is alive",
            f"If it has ended, delete {running.parent / '*.running'}",
        )


def _in_use(running: Path, sign: str, fix: str = "Let it end") -> InvalidValueError:
    return InvalidValueError(
        printable(
            f"Expected no other live run in {running.parent}, but {sign}. {fix}, or choose "
            "another folder."
        )
    )


def _marker(running: Path | None) -> dict[str, Any] | None:
    try:
        return dict(json.loads(running.read_bytes())) if running else None
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}


def _this_host() -> dict[str, Any]:
    """Process numbers start anew with each boot, and containers have their own."""
    host: dict[str, Any] = {"host": platform.node(), "boot": None, "namespace": None}
    with contextlib.suppress(OSError):
        host["boot"] = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        host["namespace"] = os.readlink("/proc/self/ns/pid")
    return host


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
