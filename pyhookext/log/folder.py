"""The names in a log's folder, and who may write there. docs/runs.md describes the format."""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pyhookext.errors import InvalidValueError
from pyhookext.log import liveness
from pyhookext.text import listed, printable

_NAME = re.compile(
    r"attempt(\d+)-rank(\d+)of(\d+)"
    r"(?:-(\d+|channels)\.safetensors|\.(running|partial)|-(\d+)\.closed)",
    re.ASCII,
)
# What a run leaves beside its log, and what file systems and file managers do.
_COMPANIONS = ("report.html", "incidents", "lost+found", "Thumbs.db", "desktop.ini")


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
    # How many segments there were then. A copy of the folder may lack some, or keep `running`.
    closed_after: int | None = None

    def state(self) -> liveness.State:
        return "closed" if self.closed_after is not None else liveness.state_of(self.running)


def writers_in(folder: Path) -> dict[Writer, WriterFiles]:
    """Oldest first."""
    found: dict[Writer, WriterFiles] = {}
    for match in filter(None, map(_NAME.fullmatch, os.listdir(folder))):
        files = found.setdefault(Writer(*map(int, match.groups()[:3])), WriterFiles())
        if match[6]:
            files.closed_after = int(match[6])
        elif (kind := match[4] or match[5]).isdigit():
            files.segments[int(kind)] = folder / match[0]
        else:
            setattr(files, kind, folder / match[0])
    return dict(sorted(found.items()))


def states_and_files(
    folder: Path,
) -> tuple[dict[Writer, liveness.State], dict[Writer, WriterFiles]]:
    """Asks who lives before it lists the files, so a writer that has ended has left them all.

    One that closes while it is asked about seems killed, until the listing shows its closing file.
    """
    asked = {writer: files.state() for writer, files in writers_in(folder).items()}
    writers = writers_in(folder)
    states: dict[Writer, liveness.State] = {
        writer: asked.get(writer, "running") if files.closed_after is None else "closed"
        for writer, files in writers.items()
    }
    return states, writers


def changes_in(folder: Path) -> list[object]:
    """Differs from an earlier result if there is more to read, or a writer has ended."""
    return [
        (
            writer,
            files.state(),
            number,
            files.segments[number].stat().st_mtime_ns if number >= 0 else 0,
        )
        for writer, files in writers_in(folder).items()
        for number in [max(files.segments, default=-1)]
    ]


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
        if files.running and files.closed_after is None:
            liveness.refuse_if_alive(files.running)
    for files in earlier.values():
        for leftover in filter(None, (files.running, files.partial)):
            leftover.unlink(missing_ok=True)
    attempt = max((each.attempt for each in earlier), default=0) + 1
    return Writer(attempt, rank, ranks), any(each.segments for each in earlier.values())
