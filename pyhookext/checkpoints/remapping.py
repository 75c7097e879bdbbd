"""`remap_on_load`."""

from typing import Any

from pyhookext.errors import UnsupportedError


def remap_on_load(*args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError("remap_on_load is not built yet.")
