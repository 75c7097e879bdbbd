"""Keeps users' text as text on a terminal."""

import sys


def printable(text: str) -> str:
    """`text` with control characters, which a terminal would obey, spelled as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def stdout_can_show(text: str) -> bool:
    try:
        text.encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except (UnicodeEncodeError, LookupError):
        return False
    return True
