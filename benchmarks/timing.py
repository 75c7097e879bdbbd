"""Interleaved timing, and the rows that the suites print."""

import ctypes
import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


class Race:
    """Times the runners in shuffled turns, so that a noisy machine slows all of them alike.

    Each turn gets a fresh input from `make_input`, untimed, so that no runner profits from data
    that another left in the cache, or that the branch predictor has learnt.
    """

    def __init__(
        self,
        runners: Mapping[str, Callable[[Any], object]],
        make_input: Callable[[], Any],
        rounds: int = 21,
        warm_up: int = 2,
    ) -> None:
        self._times: dict[str, list[float]] = {name: [] for name in runners}
        order, shuffler = list(runners), random.Random(0)
        gc.collect()
        gc.freeze()
        for round_ in range(warm_up + rounds):
            shuffler.shuffle(order)
            for name in order:
                data = make_input()
                start = time.perf_counter()
                runners[name](data)
                if round_ >= warm_up:
                    self._times[name].append(time.perf_counter() - start)
        gc.unfreeze()

    def seconds(self, name: str) -> float:
        return statistics.median(self._times[name])

    def ratio(self, name: str, baseline: str) -> float:
        """The median, over the rounds, of one runner's time over another's."""
        pairs = zip(self._times[name], self._times[baseline], strict=True)
        return statistics.median(a / b for a, b in pairs)


def keep_freed_memory() -> None:
    """glibc returns freed activations to the system by chance, which moves a step by up to 15%.

    From here on no runner pays for page faults, so that the bare model is at its fastest.
    """
    trim_threshold, mmap_max, libc = -1, -4, ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def heading(title: str) -> None:
    print(f"\n{title}", flush=True)


def row(
    label: str,
    value: float,
    unit: str = "x",
    *,
    at_most: float | None = None,
    at_least: float | None = None,
) -> None:
    verdict = ""
    if at_most is not None:
        verdict = f"target <= {at_most:.3g}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        verdict = f"target >= {at_least:.3g}: {'met' if value >= at_least else 'MISSED'}"
    digits = 3 if abs(value) < 2 else 1
    print(f"  {label:<62} {value:>9.{digits}f} {unit:<4} {verdict}".rstrip(), flush=True)


def anonymous_bytes() -> int:
    """The process's resident memory that no file backs. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))
