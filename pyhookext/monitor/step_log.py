"""`log=`: copies each recorded step as it ends, and hands the copies to a thread that writes."""

import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.util import Finalize
from pathlib import Path

from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name, warn_without_raising
from pyhookext.kernels.site_table import SiteTable
from pyhookext.kernels.streams import is_capturing
from pyhookext.log import open_logs
from pyhookext.log.attempt import Attempt
from pyhookext.log.folder import Writer
from pyhookext.monitor.log_windows import Delivery, Windows
from pyhookext.monitor.parameters import Parameters
from pyhookext.monitor.reader import Reader
from pyhookext.monitor.recorder import RecordedSite, Recorder
from pyhookext.monitor.table_copies import StepCopy, copy_step, copy_table
from pyhookext.record.record import RunEvent
from pyhookext.text import printable
from pyhookext.torch_internals.sharding import tensor_parallel_leader
from pyhookext.torch_internals.threads import use_one_thread_here

# The seconds between two writes: few at first, so that a short run has several windows too.
FIRST_INTERVAL, INTERVAL = 1.0, 6.0
# A row is one site in one step. So many are handed over at once, and so many end a window.
DELIVERY_ROWS, WINDOW_ROWS = 2**15, 2**17
# A window's recorded steps: enough to make up for a segment's header, and few enough that the
# memory which they hold stops growing early in a run.
_FEWEST_STEPS, _MOST_STEPS = 16, 1000
# With more deliveries than this waiting, training waits for the disk, but only for so long.
_MOST_WAITING, PATIENCE_SECONDS = 4, 30.0


def checked_folder(log: object) -> Path | None:
    if log is None:
        return None
    if not isinstance(log, str | os.PathLike):
        raise InvalidTypeError(
            f"Expected log to be a folder such as 'runs/a', but found {type_name(log)}. "
            "A TensorBoard writer, a W&B run or a function goes in to=."
        )
    # A script may change its working directory later.
    folder = Path(os.path.realpath(Path(log).expanduser()))
    if not os.fspath(log) or (folder.exists() and not folder.is_dir()):
        raise InvalidValueError(
            f"Expected log to be a folder such as 'runs/a', but {os.fspath(log)!r} is none."
        )
    return folder


class StepLog:
    """It does not read the device's history, so no length of that can make it lose a step."""

    # The advice when a run starts over in an earlier one's folder. Without any, nothing is said.
    to_resume = "call the monitor's load_state_dict() before the first step"

    def __init__(
        self, owner: object, folder: Path, recorder: Recorder, reader: Reader, model: Parameters
    ) -> None:
        """It closes by itself when `owner` is collected, or when the process ends."""
        self.folder, self._attempt = folder, Attempt(folder)
        self._recorder, self._reader, self._model = recorder, reader, model
        self._steps: list[StepCopy] = []
        self._next_step = self._events = self._rows = self._window_rows = self._window_first = 0
        self._leader: int | None = None
        # The events of a loaded state, which may be newer than the last segment before it.
        self._inherited: tuple[RunEvent, ...] = ()
        # Whether the attempt has taken a step, and whether any has yet to be written.
        self._begun = self._unwritten = self._closed = self._stalled = False
        self._began_at = self._due = 0.0
        # Held while steps are taken or handed over, and never while waiting.
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[Delivery | Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="pyhookext log", daemon=True)
        self._thread.start()
        open_logs.add(self)
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has started.
        Finalize(owner, self.close, exitpriority=0)

    def take_step(self, recorded: bool) -> None:
        """Call it just before each step ends."""
        if self._closed:
            return
        with self._lock:
            if not self._begun:
                self._begin()
            if recorded:
                copies = [copy_step(each) for each in list(self._recorder.tables.values())]
                self._steps += copies
                self._rows += len(self._recorder.recorded)
                self._unwritten = True
            self._unwritten |= len(self._recorder.events) > self._events
            self._next_step = self._recorder.step + 1
            length = (self._next_step - self._window_first) // self._recorder.settings.every
            is_full = self._window_rows + self._rows >= WINDOW_ROWS or length >= _MOST_STEPS
            if is_full or (self._unwritten and time.monotonic() >= self._due):
                self._deliver(write=True, ends_window=is_full or self._window_is_long())
            elif self._rows >= DELIVERY_ROWS:
                self._deliver(write=False)
            else:
                return
        if self._queue.qsize() > _MOST_WAITING:
            self._wait()

    def flush(self) -> bool:
        if not self._lock.acquire(timeout=0.2):
            return False
        try:
            if not self._closed and (self._begun or not self._attempt.follows_steps):
                self._deliver(write=True)
        finally:
            self._lock.release()
        self._wait()
        return True

    def end_window(self) -> None:
        """A run may resume from here, which then cuts no window in two and leaves no gap."""
        if not self._closed and self._next_step > self._window_first:
            with self._lock:
                self._deliver(write=True, ends_window=True)
            self._wait()

    def before_reset(self) -> None:
        with self._lock:
            if self._begun and not self._closed:
                self._deliver(write=True, ends_window=True, is_last=True)
            self._events = 0

    def resume_at(self, step: int) -> None:
        """Comes after a reset. Going back is another attempt, which replaces the later steps."""
        if self._begun and not self._closed:
            self._queue.put(self._attempt.close)
            self._wait()
            self._attempt, self._begun = Attempt(self.folder), False
        self._attempt.start = self._next_step = self._window_first = step

    def close(self) -> None:
        if threading.current_thread() is self._thread:
            # The garbage collector has run there.
            threading.Thread(target=self.close).start()
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            seen = any(each.seen for each in self._recorder.find()) or self._recorder.events
            if not self._begun and (seen or not self._attempt.follows_steps):
                self._begin()
            if self._begun:
                self._deliver(write=True, ends_window=True, is_last=True)
            self._queue.put(self._attempt.close)
        self._stalled = False
        self._wait()
        open_logs.remove(self)
        self._queue.put(None)

    @property
    def writer(self) -> Writer:
        return self._attempt.writer

    def move(self, folder: Path) -> None:
        """Go on in another folder, with what has been written."""
        if self._closed:
            self._attempt.move(folder)
        else:
            self._queue.put(lambda: self._attempt.move(folder))
            self._wait()
        self.folder = folder

    def delete(self) -> None:
        self.close()
        self._attempt.delete()

    def disown(self) -> None:
        self._closed, self._lock = True, threading.Lock()

    def _begin(self) -> None:
        attempt, model = self._attempt, self._model.model
        self._begun, self._began_at = True, time.monotonic()
        self._due = self._began_at + FIRST_INTERVAL
        self._inherited = self._reader.carried.events if self._reader.carried else ()
        self._leader = None if model is None else tensor_parallel_leader(model)
        if attempt.follows_steps and attempt.start == attempt.writer.rank == 0 and self.to_resume:
            warn_without_raising(
                f"This run starts from step 0, so it takes the place of the one in "
                f"{printable(str(self.folder))}. That one stays there, and opens with "
                f"hx.open_run(folder, attempt={attempt.writer.attempt - 1}). To go on with a run, "
                f"{self.to_resume}."
            )

    def _window_is_long(self) -> bool:
        """Windows grow with the run, so that a short one has several and a long one few."""
        settings, length = self._recorder.settings, self._next_step - self._window_first
        least = settings.every * max(2 * settings.histogram_every, _FEWEST_STEPS)
        # Without histograms, a window's end saves nothing but the rewriting of its rows.
        if settings.binning is None:
            return self._window_rows + self._rows >= DELIVERY_ROWS
        return length >= max(least, (self._next_step - self._attempt.start) // 8)

    def _deliver(self, write: bool, ends_window: bool = False, is_last: bool = False) -> None:
        recorder, now = self._recorder, time.monotonic()
        tables = dict(recorder.tables)
        sites: dict[SiteTable, list[RecordedSite]] = {each: [] for each in tables.values()}
        for each in recorder.find():
            sites.get(each.table, []).append(each)
        events = tuple(recorder.events[self._events :])
        head = self._reader.blank()
        run = head.run._replace(steps=max(head.run.steps, self._next_step))
        delivery = Delivery(
            self._attempt,
            replace(head, run=run, events=(*self._inherited, *events)),
            {table: [each.info for each in own] for table, own in sites.items()},
            {table for (_, training), table in tables.items() if training},
            self._steps,
            self._next_step,
            self._leader,
            [] if write else None,
            self._reader.carried,
            ends_window,
            is_last,
        )
        if self._stalled:
            delivery.steps = []
        elif write and all(map(self._may_copy, sites)):
            try:
                delivery.tables = [copy_table(*each) for each in sites.items() if each[1]]
            except RuntimeError as error:  # The device has failed, or is out of memory.
                self._attempt.warn(error)
        self._queue.put(delivery)
        self._events, self._inherited = self._events + len(events), ()
        self._steps, self._rows, self._window_rows = [], 0, self._window_rows + self._rows
        if write:
            self._unwritten = False
            self._due = now + min(max(now - self._began_at, FIRST_INTERVAL), INTERVAL)
        if ends_window:
            self._window_first, self._window_rows = self._next_step, 0

    def _may_copy(self, table: SiteTable) -> bool:
        """A call to CUDA from the writing thread could break another thread's graph capture."""
        if threading.current_thread() is self._thread:
            return table.device.type == "cpu"
        return not is_capturing(table.device)

    def _wait(self) -> None:
        """Until the thread has caught up. A bare lock, since a signal handler may be calling."""
        if self._stalled or not self._thread.is_alive():
            return
        done = threading.Lock()
        done.acquire()

        def caught_up() -> None:
            self._stalled = False
            done.release()

        self._queue.put(caught_up)
        if not done.acquire(timeout=PATIENCE_SECONDS):
            self._stalled = True
            self._attempt.warn(f"a write has taken more than {PATIENCE_SECONDS:g} seconds")

    def _write(self) -> None:
        use_one_thread_here()
        windows = Windows()
        while True:
            try:
                job = self._queue.get(timeout=FIRST_INTERVAL)
            except queue.Empty:
                job = self._deliver_if_overdue
            if job is None:
                return
            try:
                windows.take(job) if isinstance(job, Delivery) else job()
            except Exception as error:
                self._attempt.warn(error)
            del job
            self._attempt.show_life()

    def _deliver_if_overdue(self) -> None:
        """For a run that hangs, or is busy with something other than steps."""
        if time.monotonic() > self._due + FIRST_INTERVAL and self._lock.acquire(blocking=False):
            try:
                is_new = self._unwritten or len(self._recorder.events) > self._events
                if is_new and self._begun and not self._closed:
                    self._deliver(write=True)
            finally:
                self._lock.release()
