"""The limit on what one capture may keep."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

import torch

from pyhookext.devices.sizes import byte_text, memory_of
from pyhookext.errors import Error
from pyhookext.hooks.sites import Site

# Of a device's memory, where the user sets no limit.
DEFAULT_SHARE = 0.25


class BudgetError(Error, MemoryError):
    """A capture would need more memory than it may take."""


class Budget:
    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes
        self._held: Counter[torch.device] = Counter()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def taking(
        self, site: Site, device: torch.device, size: int, replacing: int = 0
    ) -> Iterator[None]:
        """Around an allocation of `size` bytes, which frees `replacing` bytes."""
        limit, origin = self._max_bytes, "max_bytes"
        if limit is None:
            limit, origin = int(memory_of(device) * DEFAULT_SHARE), f"{DEFAULT_SHARE:.0%} of it"
        with self._lock:
            others = self._held[device] - replacing
            if others + size > limit:
                cause = (
                    f"Beside the {byte_text(others)} held already, that passes the limit of "
                    f"{byte_text(limit)} ({origin}). Raise max_bytes, or choose"
                )
                raise _refusal(site, device, size, cause)
            self._held[device] = others + size
        try:
            yield
        except BaseException as error:
            self.give_back(device, size - replacing)
            if isinstance(error, torch.OutOfMemoryError):
                raise _refusal(site, device, size, "There is not that much left. Choose") from error
            raise

    def give_back(self, device: torch.device, size: int) -> None:
        with self._lock:
            self._held[device] -= size


def _refusal(site: Site, device: torch.device, size: int, cause: str) -> BudgetError:
    return BudgetError(
        f"Keeping the {site[1]} of {site[0]!r} takes {byte_text(size)} ({size:,} bytes) of the "
        f"memory of {device}. {cause} fewer layers, a smaller last= or a narrower dtype=."
    )
