"""What a file may declare. Each limit is checked before the memory is allocated."""

from pyhookext.checkpoints.errors import FormatError

TENSORS_IN_A_FILE = 250_000
KEYS_IN_AN_INDEX = 1_000_000
KEY_LENGTH = 4096
NESTING = 200
DIMENSIONS = 64
HEADER_BYTES = 100_000_000
PARTS_IN_A_KEY = 1000


def expanded_bytes(file_size: int) -> int:
    """How large compression, or a stride of zero, may make what a file holds."""
    return 2**28 + 100 * file_size


def check(found: int, most: int, what: str) -> None:
    if found > most:
        raise FormatError(
            f"It is past a limit: expected at most {most:,} {what}, but found {found:,} or more. "
            "Stack small tensors, keep the data plain, or open a file that you trust with torch."
        )
