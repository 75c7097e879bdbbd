"""`hx.open_run`."""

import os
from pathlib import Path

from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.files import file_errors
from pyhookext.log import open_logs
from pyhookext.log.folder import logs_inside, states_and_files
from pyhookext.log.reading import Log, up_to_attempt
from pyhookext.reports import json_format
from pyhookext.reports.report import Report
from pyhookext.reports.run import Run
from pyhookext.text import listed


def open_run(path: str | os.PathLike[str], *, attempt: int | None = None) -> Report:
    """The `Report` of a log's folder, with every recorded step, or of a saved `.json` report.

        run = hx.open_run("runs/a")
        run.findings, run.history("fc1")["std"], run.to_pandas()

    The run may have ended, been killed or still go on. `attempt` shows it as that attempt left it,
    with the steps that later ones have replaced.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"Expected a path such as 'runs/a', but found {type_name(path)}.")
    path = Path(path).expanduser()
    with file_errors("read", path):
        if path.is_dir():
            return Run(_open_log(Path(os.path.realpath(path)), attempt))
        if path.suffix.lower() in (".html", ".csv"):
            raise InvalidValueError(
                f"Expected a .json report, but found {os.fspath(path)!r}. The page and the CSV "
                "hold only part of a report, so save it as .json too."
            )
        if path.exists() and (path.suffix == ".safetensors" or attempt is not None):
            raise InvalidValueError(
                f"Expected a log's folder, but found the file {os.fspath(path)!r}. Pass the folder "
                "that was given to log=."
            )
        return Report(*json_format.read(path))


def _open_log(folder: Path, attempt: int | None) -> Log:
    open_logs.flush(folder)
    states, writers = states_and_files(folder)
    if writers:
        return Log(folder, writers if attempt is None else up_to_attempt(writers, attempt), states)
    if inside := logs_inside(folder):
        raise InvalidValueError(
            f"Expected one run in {str(folder)!r}, but its subfolders hold the runs "
            f"{listed([each.name for each in inside])}. Open one, such as {str(inside[0])!r}."
        )
    raise InvalidValueError(
        f"Expected a run's log in {str(folder)!r}, but there is none. Pass a folder that was "
        "given to log=, or a .json report."
    )
