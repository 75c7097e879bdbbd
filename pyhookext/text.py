"""Keeps users' text as text on a terminal and in a spreadsheet."""

import sys
import unicodedata
from collections.abc import Collection
from itertools import islice


def printable(text: str) -> str:
    """`text` with control characters, which a terminal would obey, spelled as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def inert_cell(text: str) -> str:
    """`text` behind an apostrophe if a spreadsheet could take it for a formula."""
    text = printable(text)
    # Some take the full-width forms of these signs as well.
    first = unicodedata.normalize("NFKC", text).lstrip()[:1]
    return f"'{text}" if first in ("=", "+", "-", "@", "'") else text


def stdout_can_show(text: str) -> bool:
    try:
        text.encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except (UnicodeEncodeError, LookupError):
        return False
    return True


def listed(names: Collection[object], most: int = 8) -> str:
    shown = ", ".join(repr(str(name)[:200]) for name in islice(names, most))
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
