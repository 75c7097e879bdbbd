"""Every private PyTorch interface that the library touches."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyhookext.torch_internals.lookup import private

# The attributes under which torch.compile, FSDP1 and checkpoint_wrapper keep what they wrap.
WRAPPED_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def _has_no_memory(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return tensor.layout is torch.strided
    return False


_SELECTIVE = "observed layers cannot be checkpointed selectively"
_REENTRANT = "layers in a reentrant checkpoint or in compiled code may show no gradients"

# -1 outside any backward pass.
backward_pass_id: Callable[[], int] = private(
    "torch._C:_current_graph_task_id", lambda: -1, "checkpointed layers count twice"
)
backward_keeps_graph: Callable[[], bool] = private(
    "torch._C:_autograd._get_current_graph_task_keep_graph",
    lambda: True,
    "a leaf's gradient also counts in later backward passes, which the layer had no part in",
)
running_backward_node = private("torch._C:_current_autograd_node", lambda: None, _REENTRANT)
# Whether `is_grads_batched` or a vectorised Jacobian made this gradient.
is_batched: Callable[[Tensor], bool] = private(
    "torch._C:_functorch.is_legacy_batchedtensor", _has_no_memory, None
)
# Hides our ops from selective checkpointing, which replays ops by their position.
without_dispatch_modes: Callable[[], contextlib.AbstractContextManager[Any]] = private(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext, _SELECTIVE
)
# Whether torch.fx is passing its proxies through the model.
in_fx_trace = private("torch.fx._symbolic_trace:is_fx_symbolic_tracing", lambda: False, None)
_dispatch_modes = private("torch._C:_len_torch_dispatch_stack", lambda: 0, _SELECTIVE)
_forward_ad_enabled = private("torch._C:_is_fwd_grad_enabled", lambda: True, _REENTRANT)
_jit_tracing = private("torch._C:_is_tracing", lambda: torch._C._get_tracing_state(), None)
_functorch_active = private(
    "torch._C:_are_functorch_transforms_active",
    private(
        "torch._C:_functorch.peek_interpreter_stack",
        lambda: False,
        "an observed model cannot run under torch.func",
    ),
    None,
)


def op_observers() -> tuple[Callable[[], object], ...]:
    """Whether a dispatch mode, and whether the profiler, is running. Neither has a Python frame."""
    profiler = torch.autograd.profiler
    return _dispatch_modes, functools.partial(getattr, profiler, "_is_profiler_enabled", False)


# A torch without CUDA has none.
_raw_cuda_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_cuda_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


def current_cuda_stream(index: int | None) -> torch.cuda.Stream:
    """`torch.cuda.current_stream`, which takes as long as a launch, without a new object."""
    if _raw_cuda_stream is None or index is None:
        return torch.cuda.current_stream(index)
    key = index, _raw_cuda_stream(index)
    if key not in _cuda_streams:
        _cuda_streams[key] = torch.cuda.current_stream(index)
    return _cuda_streams[key]


def bare_op(overload: Any) -> Callable[..., None]:
    """The op without the Python frame that wraps it."""
    return getattr(overload, "_op", overload)  # type: ignore[no-any-return]


def in_backward() -> bool:
    return backward_pass_id() != -1


def in_plain_eager() -> bool:
    """Whether no transform, tracer or dispatch mode is watching the ops that run."""
    return not (_dispatch_modes() or _functorch_active() or _jit_tracing())


def in_plain_forward() -> bool:
    return backward_pass_id() == -1 and not (
        _dispatch_modes() or _functorch_active() or _jit_tracing()
    )


def active_transform() -> str | None:
    """What is running whose tensors have no values of their own to read."""
    if _functorch_active():
        return "vmap or another torch.func transform"
    return "torch.jit.trace" if _jit_tracing() else None


def is_fake(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "FakeTensor"


def in_function_forward() -> bool:
    """Whether a custom autograd Function's forward, such as a reentrant checkpoint, is running."""
    return not (_forward_ad_enabled() or torch.is_inference_mode_enabled())


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    """A counter, shared by all views of a tensor, that in-place ops advance."""
    return tensor._version


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's own part of a DTensor or of a pending collective; otherwise `tensor`."""
    dtensors = sys.modules.get("torch.distributed.tensor")
    if dtensors and isinstance(tensor, dtensors.DTensor):
        tensor = tensor.detach().to_local()
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor):
        tensor = tensor.wait()
    return tensor


def loss_scale(scaler: Any) -> Tensor | None:
    """A GradScaler's scale on its device. `get_scale()` would sync."""
    return scaler._scale if scaler.is_enabled() else None


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, this keeps every name of a shared child."""
    return {name: child for name, child in module._modules.items() if child is not None}


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dictionary of children, some of which may be None."""
    table: Any = module._modules
    return table if isinstance(table, dict) else dict(table.items())  # TorchScript's is none.


def has_own_parameters(module: torch.nn.Module) -> bool:
    """FSDP1's flat parameter belongs to the layers inside."""
    return any(x is not None and name != "_flat_param" for name, x in module._parameters.items())


def intercept_parallel_apply(interceptor: Any) -> Callable[[], None]:
    """Route DataParallel's replicas through `interceptor(apply, dim, output_device, *args)`.

    Nothing on a replica tells its place in the batch, and a model that was hooked before it was
    wrapped has no wrapper to hook. This one function serves the class and `data_parallel()` alike.
    The result undoes it.
    """
    home: Any = sys.modules.get("torch.nn.parallel.data_parallel")
    apply, active = getattr(home, "parallel_apply", None), True
    if apply is None:
        return lambda: None

    def parallel_apply(*args: Any, **kwargs: Any) -> Any:
        if not active:
            return apply(*args, **kwargs)
        caller = sys._getframe(1).f_locals
        settings = vars(caller["self"]) if "self" in caller else caller
        dim, output_device = settings.get("dim", 0), settings.get("output_device")
        return interceptor(apply, dim, output_device, *args, **kwargs)

    def undo() -> None:
        nonlocal active
        active = False
        # Somebody else's wrapper around ours must stay.
        if home.parallel_apply is parallel_apply:
            home.parallel_apply = apply

    home.parallel_apply = parallel_apply
    return undo
