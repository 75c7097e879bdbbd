"""What stands in for the objects in a pickle, whose classes are never imported."""

import dataclasses
from typing import Any

from pyhookext.errors import type_name
from pyhookext.text import printable


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Placeholder:
    """An object from a file, as data: its class's name, and what would have rebuilt it.

    Its attributes read as they did, so `args.lr` works on what was an `argparse.Namespace`.
    """

    type_name: str
    # None where the file names the class or function itself.
    arguments: tuple[Any, ...] | None = None
    state: Any = None
    # What a subclass of dict, or of list or set, held.
    entries: dict[Any, Any] = dataclasses.field(default_factory=dict)
    members: list[Any] = dataclasses.field(default_factory=list)

    def __getattr__(self, name: str) -> Any:
        if name != "state" and not name.startswith("__") and name in attributes(self):
            return attributes(self)[name]
        raise AttributeError(f"The placeholder has no attribute {name!r}.")

    def __repr__(self) -> str:
        return f"<placeholder for {printable(self.type_name[:200])}>"


def attributes(placeholder: Placeholder) -> dict[Any, Any]:
    state = placeholder.state
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
        # A class with slots keeps them second.
        return {**state[0], **state[1]} if isinstance(state[0], dict) else state[1]
    return state if isinstance(state, dict) else {}


def kind_of(value: object) -> str:
    return printable(value.type_name[:200] if isinstance(value, Placeholder) else type_name(value))
