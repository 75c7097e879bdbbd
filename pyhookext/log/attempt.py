"""One writer's files. A disk that fails costs steps of the log, and never the run."""

import contextlib
import errno
import os
from pathlib import Path

from pyhookext.errors import type_name, warn_without_raising
from pyhookext.files import file_errors
from pyhookext.log import liveness
from pyhookext.log.folder import Writer, next_writer, writers_in
from pyhookext.log.segment import Span, write_segment
from pyhookext.ranks import rank_and_count
from pyhookext.record.record import Record
from pyhookext.text import printable

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# How many segments wait in memory for a full disk to make room.
_MOST_WAITING = 4


class Attempt:
    def __init__(self, folder: Path) -> None:
        """Takes the folder, or raises if it holds something else or a live run."""
        self.folder, self._warned = folder, False
        self._waiting: dict[str, tuple[Record, Span]] = {}
        self._number, self._closed = 0, False
        # The step at which it began, and whether it began in a folder that held steps.
        self.start, self.follows_steps = 0, False
        self.writer = Writer(1, *_rank_and_count())
        with file_errors("keep a log in", folder):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self.writer, self.follows_steps = next_writer(folder, *self.writer[1:])
                liveness.mark(self._running)
            except OSError as error:
                if error.errno not in _NO_SPACE:
                    raise
                self.warn(error)

    @property
    def _running(self) -> Path:
        return self.folder / f"{self.writer}.running"

    def show_life(self) -> None:
        if not self._closed:
            liveness.renew(self._running)

    def write(self, record: Record, span: Span, finished: bool) -> None:
        """The open window. Once it is `finished`, the next call begins another."""
        self._waiting[self.writer.segment(self._number)] = record, span
        self._number += finished
        self._write_waiting()

    def write_channels(self, record: Record, span: Span) -> None:
        self._waiting[f"{self.writer}-channels.safetensors"] = record, span
        self._write_waiting()

    def close(self) -> None:
        self._write_waiting()
        self._waiting.clear()
        self._closed = True
        with contextlib.suppress(OSError):
            self._running.replace(self.folder / f"{self.writer}-{self._number:06}.closed")

    def move(self, folder: Path) -> None:
        """The attempts that this one follows move too. Other ranks may be moving them as well."""
        folder.mkdir(parents=True, exist_ok=True)
        earlier = [each for each in writers_in(self.folder) if self.writer.follows(each)]
        for path in [x for writer in (*earlier, self.writer) for x in self._files_of(writer)]:
            with contextlib.suppress(FileNotFoundError):
                path.replace(folder / path.name)
        self.folder = folder

    def delete(self) -> None:
        for path in self._files_of(self.writer):
            path.unlink()

    def _files_of(self, writer: Writer) -> list[Path]:
        return sorted(self.folder.glob(f"{writer}[-.]*"))

    def warn(self, cause: BaseException | str) -> None:
        if not self._warned:
            self._warned = True
            if not isinstance(cause, str):
                code = getattr(cause, "errno", None)
                cause = os.strerror(code) if code else f"{type_name(cause)}: {cause}"
            warn_without_raising(
                printable(
                    f"pyhookext cannot write the log in {self.folder} ({cause}). Training goes on, "
                    "and so does the log once it can, which may leave a gap in it."
                )
            )

    def _write_waiting(self) -> None:
        """In order, so that a reader can count on all but a writer's last segment to stay."""
        try:
            for name, (record, span) in list(self._waiting.items()):
                self.folder.mkdir(parents=True, exist_ok=True)
                write_segment(
                    self.folder / name, self.folder / f"{self.writer}.partial", record, span
                )
                del self._waiting[name]
        except OSError as error:
            self.warn(error)
            self._waiting = dict(list(self._waiting.items())[-_MOST_WAITING:])


def _rank_and_count() -> tuple[int, int]:
    """A launcher's word counts too, since `watch` may come before `init_process_group`."""
    rank, count = rank_and_count()
    told = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if count == 1 and all(each.isdecimal() for each in told):
        return int(told[0]), int(told[1])
    return rank, count
