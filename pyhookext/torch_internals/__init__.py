"""Every private PyTorch interface that the library touches."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

# The attributes under which torch.compile, FSDP1 and checkpoint_wrapper keep what they wrap.
WRAPPED_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

_graph_task_id = torch._C._current_graph_task_id
_dispatch_modes = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing


def bare_op(overload: Any) -> Callable[..., None]:
    """The op without the Python frame that wraps it."""
    return overload._op  # type: ignore[no-any-return]


def backward_pass_id() -> int:
    """-1 outside any backward pass."""
    return _graph_task_id()


def in_backward() -> bool:
    return _graph_task_id() != -1


def in_plain_eager() -> bool:
    """Whether no transform, tracer or dispatch mode is watching the ops that run."""
    return not (_dispatch_modes() or _functorch_active() or _jit_tracing())


def in_plain_forward() -> bool:
    return _graph_task_id() == -1 and not (
        _dispatch_modes() or _functorch_active() or _jit_tracing()
    )


def active_transform() -> str | None:
    """What is running whose tensors have no values of their own to read."""
    if _functorch_active():
        return "vmap or another torch.func transform"
    return "torch.jit.trace" if _jit_tracing() else None


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Hide our ops from selective checkpointing, which replays ops by their position."""
    return _disable_current_modes()


def is_batched(gradient: Tensor) -> bool:
    """Whether `is_grads_batched` or a vectorised Jacobian made this gradient."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(gradient))


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def backward_keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def running_backward_node() -> Any:
    return torch._C._current_autograd_node()


def in_function_forward() -> bool:
    """Whether a custom autograd Function's forward, such as a reentrant checkpoint, is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def function_nodes() -> Iterator[Any]:
    """The nodes of the custom Functions whose forward is running, innermost first.

    Autograd has no accessor for them, but each is a `ctx` argument on the Python stack.
    """
    for frame in _callers():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, BackwardCFunction):
                yield first


def in_parallel_apply() -> bool:
    module = "torch.nn.parallel.parallel_apply"
    return any(frame.f_globals.get("__name__") == module for frame in _callers())


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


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


def shard_coordinates(tensor: Tensor) -> tuple[int, ...]:
    """Which part of a DTensor this rank holds. Ranks with the same answer hold the same values."""
    placements: Any = getattr(tensor, "placements", None)
    if placements is None:
        return ()
    pairs = zip(placements, tensor.device_mesh.get_coordinate() or (), strict=False)  # type: ignore[attr-defined]
    return tuple(place for placement, place in pairs if not placement.is_replicate())


def is_sharded(tensor: Tensor, dim: int) -> bool:
    return any(getattr(each, "dim", None) == dim for each in getattr(tensor, "placements", ()))


def loss_scale(scaler: Any) -> Tensor | None:
    """A GradScaler's scale on its device. `get_scale()` would sync."""
    return scaler._scale if scaler.is_enabled() else None


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, this keeps every name of a shared child."""
    return {name: child for name, child in module._modules.items() if child is not None}


def register_always_called(module: torch.nn.Module, hook: Any) -> RemovableHandle:
    """A forward hook that also runs after an exception, under the first free negative key.

    Compiled code guards on the key of such a hook. With torch's running numbers it would be
    compiled again for every block, and for every new observer.
    """
    hooks, always = module._forward_hooks, module._forward_hooks_always_called
    handle = RemovableHandle(hooks, extra_dict=always)
    handle.id = next(key for key in itertools.count(-1, -1) if hooks.setdefault(key, hook) is hook)
    always[handle.id] = True
    return handle


def is_recursive_call() -> bool:
    """Whether the module that is being called is running further up the stack as well."""
    calls = (each for each in _callers() if each.f_code.co_name == "_call_impl")
    innermost, *outer = [frame.f_locals.get("self") for frame in calls] or [None]
    return any(module is innermost for module in outer)


def hook_behind(handle: RemovableHandle) -> Any:
    """The hook that `handle` would remove, or None."""
    return (handle.hooks_dict_ref() or {}).get(handle.id)


def intercept_parallel_apply(interceptor: Any) -> None:
    """Route DataParallel's replicas through `interceptor(apply, dim, output_device, *args)`.

    Nothing on a replica tells its place in the batch, and a model that was hooked before it was
    wrapped has no wrapper to hook. This one function serves the class and `data_parallel()` alike.
    """
    home: Any = sys.modules["torch.nn.parallel.data_parallel"]
    apply = home.parallel_apply

    def parallel_apply(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_locals
        settings = vars(caller["self"]) if "self" in caller else caller
        dim, output_device = settings.get("dim", 0), settings.get("output_device")
        return interceptor(apply, dim, output_device, *args, **kwargs)

    home.parallel_apply = parallel_apply
