from collections.abc import Callable

from torch import Tensor

compiler: str
torch_headers: str
has_cuda: bool
# How the CUDA kernels were built, or why they were not.
cuda_build: str
# The sizes of csrc/cuda/kernels.h's Workspace, and of the part at its start that must be zero.
workspace_words: int
ticket_words: int

def instruction_sets() -> list[str]: ...
def direct_accumulate(
    op: Callable[..., None], observers: tuple[Callable[[], object], ...]
) -> Callable[..., None]: ...
def bound_accumulate(
    otherwise: Callable[[Tensor, int], bool],
    observers: tuple[Callable[[], object], ...],
    record: Tensor,
    counters: Tensor | None,
    bins: int,
    low: float,
    high: float,
) -> Callable[[Tensor, int], bool]: ...
def direct_summarise(
    observers: tuple[Callable[[], object], ...],
) -> Callable[..., bytearray | None]: ...
def use_instruction_set(name: str) -> None: ...
