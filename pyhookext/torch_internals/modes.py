"""The private interfaces for listening to a model's ops, and for acting unheard between them."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pyhookext.torch_internals import without_dispatch_modes
from pyhookext.torch_internals.lookup import private, required

_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
_without_function_modes = private(
    "torch._C:DisableTorchFunction", contextlib.nullcontext, "compare() has no float64 check"
)


class _MissingMode:
    def __init__(self) -> None:
        required(_DISPATCH_MODE, "a model cannot be followed op by op")


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = private(_DISPATCH_MODE, _MissingMode, None)


class EagerDispatchMode(TorchDispatchMode):
    """For code that is never compiled. Torch would import the compiler to exempt the mode."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with _without_function_modes(), without_dispatch_modes():
        yield
