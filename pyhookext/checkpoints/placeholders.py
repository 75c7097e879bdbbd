"""What stands in for the objects in a pickle, whose classes are never imported."""

from typing import Any

from pyhookext.text import printable


class Placeholder:
    """An object from a file, as data: its class's name, and what would have rebuilt it.

    Its attributes read as they did, so `args.lr` works on what was an `argparse.Namespace`.
    """

    __slots__ = ("arguments", "entries", "members", "state", "type_name")

    def __init__(self, type_name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.type_name = type_name
        # None where the file names the class or function itself.
        self.arguments = arguments
        self.state: Any = None
        # What a subclass of dict, or of list or set, held.
        self.entries: dict[Any, Any] = {}
        self.members: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        if name not in self.__slots__ and not name.startswith("__") and name in attributes(self):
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
    return (
        printable(value.type_name[:200]) if isinstance(value, Placeholder) else type(value).__name__
    )
