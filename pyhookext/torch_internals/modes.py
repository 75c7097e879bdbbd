"""The private interfaces for listening to a model's ops, and for acting unheard between them."""

import contextlib
from collections.abc import Iterator

from torch.utils._python_dispatch import TorchDispatchMode

from pyhookext.torch_internals import without_dispatch_modes
from pyhookext.torch_internals.lookup import private

_without_function_modes = private(
    "torch._C:DisableTorchFunction", contextlib.nullcontext, "compare() has no float64 check"
)


class EagerDispatchMode(TorchDispatchMode):
    """For code that is never compiled. Torch would import the compiler to exempt the mode."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with _without_function_modes(), without_dispatch_modes():
        yield
