"""The names under which version 0.1.0 pickled a model that holds its own capture."""

from pyhookext.buffers.sink import CaptureSink as Keeper
from pyhookext.buffers.sink import Settings

__all__ = ["Keeper", "Settings"]
