"""Where `watch(to=...)` sends each recorded step."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.hooks.sites import Site
from pyhookext.statistics.stats import Stats

# Takes the step's number, and the statistics of that step alone. It never raises.
Send: TypeAlias = Callable[[int, Mapping[Site, Stats]], None]


def sender_for(to: Any) -> Send | None:
    if to is None or callable(to):
        return to  # type: ignore[no-any-return]
    raise InvalidTypeError(f"Expected to= to be a function, but found {type_name(to)}.")
