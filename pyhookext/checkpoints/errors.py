"""What can go wrong with a checkpoint."""

from pyhookext.errors import InvalidValueError, NoDataError


class FormatError(InvalidValueError):
    """A file is no checkpoint, is damaged, or is past a limit."""


class MismatchError(InvalidValueError, RuntimeError):
    """The weights do not fit the model. Torch raises a RuntimeError for this."""


class ChoiceError(NoDataError, ValueError):
    """`key` names nothing in the file."""
