"""`pyhookext show`: a run's findings, and where it parts from another."""

import argparse
import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from pyhookext.errors import Notice
from pyhookext.files import file_errors, replacing
from pyhookext.log.folder import changes_in
from pyhookext.reports import page
from pyhookext.reports.opening import open_run
from pyhookext.reports.parting import partings
from pyhookext.reports.run import Run
from pyhookext.reports.summary import status, summary
from pyhookext.text import printable

HELP = "show a run's findings, or where two runs part"
POLL_SECONDS = 1.0
# Following a long run must not take a core from it.
_REST_PER_SECOND_OF_WORK = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", metavar="RUN", help="a log's folder, or a .json report")
    add("other", metavar="OTHER_RUN", nargs="?", help="a run to compare it with")
    add("--html", metavar="PAGE", type=_page_path, help="also write the page to this .html file")
    add("--table", action="store_true", help="also print the figures of the layers")
    add("--follow", action="store_true", help="keep it current until the run ends")


def run(arguments: argparse.Namespace) -> int:
    paths = [each for each in (arguments.first, arguments.other) if each is not None]
    with warnings.catch_warnings(), _display(arguments.follow) as display:
        # The summary names what is damaged.
        warnings.filterwarnings("ignore", "The segment", Notice)
        while True:
            seen, began = _changes(paths), time.monotonic()
            text, goes_on = _show(paths, arguments.html, arguments.table)
            display(text)
            if not (arguments.follow and goes_on):
                return 0
            time.sleep(_REST_PER_SECOND_OF_WORK * (time.monotonic() - began))
            while _changes(paths) == seen:
                time.sleep(POLL_SECONDS)


def _show(paths: list[str], html: Path | None, table: bool) -> tuple[str, bool]:
    """The text, and whether a run may yet change."""
    runs = [open_run(each) for each in paths]
    if len(runs) == 1:
        parted, sections = [], [summary(runs[0], paths[0], table)]
    else:
        parted = [*map(printable, partings(runs, paths))]
        own = (
            f"== {printable(x)}\n\n{summary(y, x, table)}" for x, y in zip(paths, runs, strict=True)
        )
        sections = ["\n".join(parted), *own]
    if html:
        other = runs[1]._record if len(runs) > 1 else None
        note = " ".join([*parted, *map(str.strip, status(runs[0], paths[0]))])
        text = page.render(runs[0]._record, runs[0].findings, other, (paths[0], paths[-1]), note)
        with file_errors("write", html):
            html.parent.mkdir(parents=True, exist_ok=True)
            with replacing(html) as temporary:
                temporary.write_text(text, encoding="utf-8")
        sections.append(printable(f"The page is in {html}."))
    goes_on = any(isinstance(x, Run) and x._log.state in ("running", "silent") for x in runs)
    return "\n\n".join(sections), goes_on


def _changes(paths: list[str]) -> list[object]:
    return [changes_in(each) for path in paths if (each := Path(path).expanduser()).is_dir()]


@contextlib.contextmanager
def _display(follows: bool) -> Iterator[Callable[[str], None]]:
    """On a terminal that can move its cursor, each text takes the place of the last."""
    if follows and sys.stdout.isatty():
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        # Not rich's shared console, which goes by the output as it was when that was made.
        if (console := Console()).is_interactive:
            with Live(console=console, auto_refresh=False) as live:
                yield lambda text: live.update(Text(text), refresh=True)
            return
    yield lambda text: print(text + "\n" * follows, flush=True)


def _page_path(text: str) -> Path:
    """`show --html a b` must not write over the run `a`."""
    if not text.lower().endswith(".html"):
        raise argparse.ArgumentTypeError(f"expected a file that ends in .html, but found {text!r}")
    return Path(text).expanduser()
