"""Tells a spike from a run's ordinary noise. docs/incidents.md gives the thresholds' reasons."""

import itertools
import math
import statistics
from collections import deque

_WARM_UP, _WINDOW = 10, 100
_OVER_THE_MEDIAN, _OVER_THE_LARGEST, _DEVIATIONS = 10.0, 3.0, 8.0
# So many spikes within so many steps are the run's new level.
_LASTING, _LASTING_WITHIN = 5, 20
# From the median difference between two normal values to their standard deviation.
_CHANGE_TO_DEVIATION = 1.048


class Level:
    """The recent values of one magnitude, without its spikes."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._spikes: deque[tuple[int, float]] = deque(maxlen=_LASTING)
        self._count = 0

    def usual_if_spike(self, value: float) -> float | None:
        """Takes the next value."""
        self._count += 1
        if (usual := self._usual_if_far_below(value)) is None:
            if 0 < value < math.inf:
                self._recent.append(value)
            return None
        self._spikes.append((self._count, value))
        if len(self._spikes) == _LASTING and self._count - self._spikes[0][0] < _LASTING_WITHIN:
            self._recent.extend(each for _, each in self._spikes if each < math.inf)
            self._spikes.clear()
        return usual

    def _usual_if_far_below(self, value: float) -> float | None:
        if len(self._recent) < _WARM_UP or not value > _OVER_THE_LARGEST * max(self._recent):
            return None
        logs = [math.log(each) for each in self._recent]
        middle = statistics.median(logs)
        # From step to step, so that a falling level does not pass for noise.
        changes = (abs(b - a) for a, b in itertools.pairwise(logs))
        deviation = _CHANGE_TO_DEVIATION * statistics.median(changes)
        least = max(math.log(_OVER_THE_MEDIAN), _DEVIATIONS * deviation)
        return math.exp(middle) if math.log(value) - middle > least else None
