"""`save_checkpoint`."""

from typing import Any

from pyhookext.errors import UnsupportedError


def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError("save_checkpoint is not built yet.")
