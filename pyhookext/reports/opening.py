"""`hx.open_run`."""

import os
from pathlib import Path

from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.files import file_errors
from pyhookext.reports import json_format
from pyhookext.reports.report import Report


def open_run(path: str | os.PathLike[str]) -> Report:
    """The `Report` that was saved as a `.json` file.

    mon.report().save("run.json")
    print(hx.open_run("run.json"))
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"Expected a path such as 'run.json', but found {type_name(path)}.")
    path = Path(path).expanduser()
    if path.suffix.lower() in (".html", ".csv"):
        raise InvalidValueError(
            f"Expected a .json report, but found {os.fspath(path)!r}. The page and the CSV hold "
            "only part of a report, so save it as .json too."
        )
    with file_errors("read", path):
        return Report(*json_format.read(path))
