"""What the audit of the optimizer has concluded, as the events of a record.

An event adds names to one kind of conclusion, or clears them. So a log only ever appends, and the
events of ranks and of resumed runs add up.
"""

from collections.abc import Iterable
from typing import NamedTuple

from pyhookext.record.record import RunEvent

TOPIC = "audit"


class Evidence(NamedTuple):
    """Stored records hold the fields in this order."""

    since: int
    figure: float = 0
    # The learning rate, where it is known and matters.
    rate: float | None = None
    # A parameter's dtype, or a layer's class.
    type: str = ""


def found_event(step: int, kind: str, found: dict[str, Evidence]) -> RunEvent:
    return RunEvent(step, TOPIC, {"kind": kind, "found": [[x, *y] for x, y in found.items()]})


def cleared_event(step: int, kind: str, names: list[str]) -> RunEvent:
    return RunEvent(step, TOPIC, {"kind": kind, "cleared": names})


def conclusions(events: Iterable[RunEvent]) -> dict[str, dict[str, Evidence]]:
    """What stands after the events, by kind and name."""
    standing: dict[str, dict[str, Evidence]] = {}
    for details in (each.details for each in events if each.topic == TOPIC):
        of_kind = standing.setdefault(details["kind"], {})
        for name in details.get("cleared", ()):
            of_kind.pop(name, None)
        for name, *evidence in details.get("found", ()):
            of_kind.setdefault(name, Evidence(*evidence))
    return standing
