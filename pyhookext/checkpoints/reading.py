"""`read_checkpoint`."""

from typing import Any

from pyhookext.errors import UnsupportedError


def read_checkpoint(*args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError("read_checkpoint is not built yet.")
