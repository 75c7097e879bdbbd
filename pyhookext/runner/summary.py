"""What a run ends with: its incidents and findings on standard error, and the page."""

import sys
import time
from pathlib import Path

from pyhookext.log.folder import Writer, writers_in
from pyhookext.reports.opening import open_run
from pyhookext.reports.report import Report
from pyhookext.reports.summary import summary
from pyhookext.runner.messages import cause, say, shielded
from pyhookext.runner.watched import PAGE, Watched

# How long the other ranks get to close their logs. A launcher kills a process 30 s after SIGTERM.
_PATIENCE_SECONDS = 10.0
# They may be waiting for this one in a collective.
_PATIENCE_AFTER_A_CRASH = 1.0
# With fewer recorded steps, most findings have nothing to go by.
_FEW_STEPS = 5


def tell(models: list[Watched]) -> None:
    deadline = time.monotonic() + (_PATIENCE_AFTER_A_CRASH if _has_crashed() else _PATIENCE_SECONDS)
    for each in models:
        shielded(_tell_of)(each, deadline)


def _tell_of(watched: Watched, deadline: float) -> None:
    if watched.log is None:
        _print(watched, watched.monitor.report())
        return
    folder = watched.log.folder
    if not _speaks_for_the_ranks(folder, watched.log.writer, deadline):
        return
    try:
        report = open_run(folder)
    except Exception as error:
        say(f"cannot read the log, and goes by the latest steps. {cause(error)}")
        report = watched.monitor.report()
    _print(watched, report)
    report.save(folder / PAGE)
    say(f"the page is {folder / PAGE}")


def _speaks_for_the_ranks(folder: Path, writer: Writer, deadline: float) -> bool:
    """Rank 0 does. It may hang until it is killed, so the first rank to crash does too."""
    if writer.ranks == 1:
        return True
    if writer.rank and not _has_crashed():
        return False
    try:
        (folder / f".attempt{writer.attempt}-reported").touch(exist_ok=not writer.rank)
    except OSError:
        return not writer.rank
    while time.monotonic() < deadline and any(
        each.ranks == writer.ranks and files.state() == "running"
        for each, files in writers_in(folder).items()
    ):
        time.sleep(0.05)
    return True


def _has_crashed() -> bool:
    """Python sets this as it prints the traceback."""
    return hasattr(sys, "last_value")


def _print(watched: Watched, report: Report) -> None:
    run = report._totals.run
    lines = ["", summary(report, watched.name, table=False)]
    if not watched.steps.is_trained:
        lines.append("  No optimizer has trained it, so each call is a step.")
    if 1 < run.steps < run.every * _FEW_STEPS and run.every > 1:
        lines.append("  Few steps were recorded. For a run so short, pass --every 1.")
    say(f"the report on {watched.name}", *lines, "")
