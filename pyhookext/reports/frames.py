"""A history as a pandas table."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from pyhookext.errors import Error
from pyhookext.hooks.sites import Site
from pyhookext.kernels import moments
from pyhookext.record.rows import SiteRows
from pyhookext.statistics.figures import figures


class MissingPandasError(Error, ImportError):
    """pandas is optional."""


def import_pandas() -> Any:
    try:
        return import_module("pandas")
    except ImportError as error:
        raise MissingPandasError(
            "Expected pandas for to_pandas(), but it cannot be imported. Run pip install pandas, "
            "or use history(), which gives tensors."
        ) from error


def long_table(pandas: Any, sites: Sequence[Site], history: SiteRows) -> Any:
    """A row per site and step. The names are categories, which take a byte or two per row."""
    places, columns = history.sites.numpy(), {"step": history.keys.numpy()}
    for column, labels in (("name", [x for x, _ in sites]), ("at", [x for _, x in sites])):
        columns[column] = pandas.Categorical(labels, list(dict.fromkeys(labels))).take(places)
    columns |= {name: x.numpy() for name, x in figures(moments.unpack(history.values)).items()}
    return pandas.DataFrame(columns, copy=False)
