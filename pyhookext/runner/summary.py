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
# With fewer recorded steps, most findings have nothing to go by.
_FEW_STEPS = 5


def tell(models: list[Watched]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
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
    """The first rank does. One that has crashed does too, if the first hangs or has no log."""
    if writer.rank and not hasattr(sys, "last_value"):
        return False
    while writer.ranks > 1:
        states = {
            each.rank: files.state()
            for each, files in writers_in(folder).items()
            if each.ranks == writer.ranks
        }
        busy = {rank for rank, state in states.items() if state in ("running", "elsewhere")}
        if writer.rank and 0 in states.keys() - busy:
            return states[0] == "killed"
        if not busy or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    return True


def _print(watched: Watched, report: Report) -> None:
    run = report._totals.run
    lines = ["", summary(report, watched.name, table=False)]
    if not watched.steps.is_trained:
        lines.append("  No optimizer has trained it, so each call is a step.")
    if 1 < run.steps < run.every * _FEW_STEPS and run.every > 1:
        lines.append("  Few steps were recorded. For a run so short, pass --every 1.")
    say(f"the report on {watched.name}", *lines, "")
