"""The private interfaces that tracing and replaying a step op by op rest on."""

import re
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils import _pytree

from pyhookext.torch_internals import in_backward
from pyhookext.torch_internals.lookup import private

_NOT_THE_USERS = ("torch", "pyhookext", "contextlib")

pytree = _pytree

# The number that this thread's next autograd node gets.
next_node_number = private(
    "torch._C:_autograd._get_sequence_nr", lambda: 0, "a backward op has no line and no module"
)
# The DDP wrapper whose forward pass is running, or None.
running_ddp = private(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module",
    lambda: None,
    "each rank of a DDP model decides alone whether to apply a step",
)
default_store = private(
    "torch.distributed.distributed_c10d:_get_default_store",
    lambda: None,
    "ranks cannot agree to skip a step",
)


class Caller(NamedTuple):
    """The innermost module that is running, and the first line outside torch."""

    name: str | None = None
    file: str | None = None
    line: int | None = None
    # Whether a checkpoint is running a forward pass again.
    recomputing: bool = False
    in_optimizer: bool = False


def caller(names: Mapping[int, str], outermost: FrameType | None = None) -> Caller:
    """`names` has the modules by id. In a backward pass, the line that began it does not count."""
    name = file = line = None
    recomputing, in_optimizer, whole_stack = False, False, in_backward()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        if module == "torch.autograd.graph" and code.co_name == "_engine_run_backward":
            break
        recomputing |= module == "torch.utils.checkpoint"
        in_optimizer |= module == "torch.optim.optimizer"
        if file is None and module.partition(".")[0] not in _NOT_THE_USERS:
            file, line = code.co_filename, frame.f_lineno
        if name is None and names and code.co_argcount and code.co_varnames[0] == "self":
            name = names.get(id(frame.f_locals.get("self")))
        if file and (name is not None or not names) and not whole_stack:
            break
        frame = frame.f_back
    return Caller(name, file, line, recomputing, in_optimizer)


def is_seeding_backward(op: Any) -> bool:
    """Whether this op makes a backward pass's first gradient. Its input is the loss."""
    frame: FrameType | None = sys._getframe(1) if op is torch.ops.aten.ones_like.default else None
    while frame is not None and frame.f_globals.get("__name__") != "torch.autograd":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_make_grads"


def node_number(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def node_op(node: Any) -> str:
    """`sqrt_backward` for `SqrtBackward0`. A custom Function's node keeps its name."""
    name: str = node.name().rpartition("::")[2]
    if isinstance(node, BackwardCFunction):
        return name
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name.rstrip("0123456789")).lower()


def op_name(op: Any) -> str:
    name: str = op.__name__
    return name.partition(".")[0].lstrip("_")


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those that `op` changes in place."""
    schema = getattr(op, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    given = {**dict(zip((each.name for each in schema.arguments), args, strict=False)), **kwargs}
    return [given.get(x.name) for x in schema.arguments if x.alias_info and x.alias_info.is_write]


def stored_values(sparse: Tensor) -> Tensor:
    """Of a COO tensor that need not be coalesced."""
    return sparse._values()


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own parameters, and its own buffers."""
    return module._parameters, module._buffers


def allows_uneven_inputs(ddp: nn.Module | None) -> bool:
    """Whether a rank may leave the training loop early, and only mirror DDP's own collectives."""
    return getattr(getattr(ddp, "_join_config", None), "enable", False)
