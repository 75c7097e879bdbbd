"""The private PyTorch interfaces behind checkpoints and devices."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.torch_internals.lookup import announce_missing, required

# The attribute of a state dict that holds each module's version.
METADATA = "_metadata"
# What `load_state_dict(assign=True)` leaves behind in that.
ASSIGN = "assign_to_params_buffers"
# The last segment of the key for what `get_extra_state` returned.
EXTRA_STATE = "_extra_state"
# The attributes of a pickled module.
MODULES, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
NON_PERSISTENT = "_non_persistent_buffers_set"
COMPILED = "_orig_mod"
# The wrappers that leave their own segment out of their keys.
HIDDEN_ATTRIBUTES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")

# Torch's own load code that takes keys or shapes other than those which the module saves.
_ADAPTING = ("torch.ao.quantization", "torch.nn.utils.spectral_norm")


def tensor_slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each parameter and buffer, after its module's path, its module and its attribute."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield path, module, name, tensor


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `Module.to` does, which would cast complex tensors to a real dtype."""
    required("torch.nn:Module._apply", "a module cannot be moved")
    model._apply(convert)


def adapts_on_load(module: nn.Module) -> bool:
    """Whether a load hook or an override may accept other keys or shapes than the module saves."""
    try:
        functions = (
            type(module)._load_from_state_dict,
            *module._load_state_dict_pre_hooks.values(),
            *module._load_state_dict_post_hooks.values(),
        )
    except AttributeError as error:
        announce_missing(f"Module.{error.name}", "a load may copy the model, so as to be undone")
        return True
    for function in functions:
        home = getattr(getattr(function, "hook", function), "__module__", None) or ""
        if home.startswith(_ADAPTING) or not home.startswith(("torch.", "pyhookext.")):
            return True
    return False


def counts_batches(module: object) -> bool:
    """Whether the module does without `num_batches_tracked` in files from before its version 2."""
    public = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    return isinstance(module, getattr(nn.modules.batchnorm, "_NormBase", public))


def rebuild_quantized(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> Any:
    """`layout` is the offset, the shape, the strides and the scheme with its scales."""
    cost = "quantized tensors cannot be read"
    typed = required("torch.storage:TypedStorage", cost)
    data = typed(wrap_storage=storage, dtype=dtype, _internal=True)
    return required("torch._utils:_rebuild_qtensor", cost)(data, *layout, False, {})


def is_dtensor(value: object) -> bool:
    dtensors = sys.modules.get("torch.distributed.tensor")
    return dtensors is not None and isinstance(value, dtensors.DTensor)


def is_fsdp1(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


def writes_to(value: object) -> int:
    """A counter that in-place ops advance; 0 for what has none."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.is_inference():
        return 0
    return value._version
