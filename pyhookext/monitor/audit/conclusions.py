"""Turns what the checks see into the record's events, when that has changed."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from pyhookext.monitor.recorder import Recorder
from pyhookext.record.audit import Evidence, cleared_event, conclusions, found_event
from pyhookext.record.record import RunEvent

# After this many events of one kind, the next waits until the run is longer by this factor. So a
# conclusion that comes and goes makes some 60 events in a million steps.
_FREE_EVENTS, _SPACING = 8, 1.25


class Conclusions:
    def __init__(self, recorder: Recorder, earlier: Iterable[RunEvent]) -> None:
        self._recorder = recorder
        self._standing = defaultdict(dict, conclusions(earlier))
        self._counts: Counter[str] = Counter()
        self._latest: dict[str, int] = {}
        self._start = recorder.step

    def standing(self, kind: str) -> dict[str, Evidence]:
        return self._standing[kind]

    def add(self, kind: str, found: dict[str, Evidence]) -> None:
        """Names that stand keep their evidence. Repeat it, since an addition may have to wait."""
        standing, step = self._standing[kind], self._recorder.step
        age = step - self._start
        if self._counts[kind] >= _FREE_EVENTS and age < _SPACING * self._latest[kind]:
            return
        if new := {name: each for name, each in found.items() if name not in standing}:
            standing.update(new)
            self._counts[kind] += 1
            self._latest[kind] = age
            self._recorder.events.append(found_event(step, kind, new))

    def clear(self, kind: str, names: Iterable[str]) -> None:
        standing = self._standing[kind]
        if standing and (gone := [name for name in names if standing.pop(name, None)]):
            self._recorder.events.append(cleared_event(self._recorder.step, kind, gone))
