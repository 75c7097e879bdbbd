"""The limit on what one capture may keep."""

import contextlib
import functools
import os
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from pyhookext.devices.sizes import byte_text
from pyhookext.errors import Error
from pyhookext.hooks.sites import Site

# Of a device's memory, where the user sets no limit.
DEFAULT_SHARE = 0.25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
            limit, origin = int(_memory_of(device) * DEFAULT_SHARE), f"{DEFAULT_SHARE:.0%} of it"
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


@functools.cache
def _memory_of(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        return int(torch.get_device_module(device).get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):  # Windows gives no figure without another dependency.
        return 2**36
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in map(Path, _CONTAINER_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            sizes.append(int(text))
    return min(sizes)
