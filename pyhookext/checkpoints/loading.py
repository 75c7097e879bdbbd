"""`load_checkpoint`."""

from typing import Any

from pyhookext.errors import UnsupportedError


def load_checkpoint(*args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError("load_checkpoint is not built yet.")
