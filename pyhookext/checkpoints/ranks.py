"""Saving and loading where every rank of a job makes the same call."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.files import FileError
from pyhookext.torch_internals.serialization import is_dtensor, is_fsdp1


def whole(tensor: Any) -> Tensor:
    """Gathers a DTensor, for which every rank must call this."""
    if is_dtensor(tensor):
        # A shard may be offloaded to the CPU, which the mesh's backend cannot send from.
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor  # type: ignore[no-any-return]


def laid_out_like(value: Tensor, wanted: Any) -> Tensor:
    """This rank's shard of `value` if `wanted` is sharded."""
    if not is_dtensor(wanted):
        return whole(value)
    from torch.distributed.tensor import distribute_tensor

    layout = wanted.device_mesh, wanted.placements
    if not is_dtensor(value) or (value.device_mesh, value.placements) != layout:  # type: ignore[attr-defined]
        value = distribute_tensor(whole(value).detach(), *layout, src_data_rank=None)
    return value if wanted.is_meta else value.to(wanted.device)


def fsdp1(model: nn.Module) -> Any:
    """The outermost `FullyShardedDataParallel` in the model, or None."""
    return next(filter(is_fsdp1, model.modules()), None)


def full_state_dicts(model: nn.Module) -> Any:
    """A context. FSDP1 may be set to give shards, or to give the first rank alone everything."""
    if (wrapper := fsdp1(model)) is None:
        return contextlib.nullcontext()
    from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType

    # Offloading from the CPU to the CPU makes no copy, and the next moment overwrites the last.
    config = FullOptimStateDictConfig(offload_to_cpu=wrapper.compute_device.type != "cpu")
    return wrapper.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config)


def shard_groups(model: nn.Module, tensors: Iterable[Any]) -> list[Any]:
    """The process groups over which the model is sharded."""
    meshes = [tensor.device_mesh for tensor in tensors if is_dtensor(tensor)]
    groups = max(meshes, key=lambda mesh: mesh.size()).get_all_groups() if meshes else []
    wrappers: list[Any] = [each for each in model.modules() if is_fsdp1(each)]
    sharding = [each for each in wrappers if each.sharding_strategy.name != "NO_SHARD"]
    return [*groups, *(each.process_group for each in sharding[:1])]


def is_first(groups: list[Any]) -> bool:
    return all(group.rank() == 0 for group in groups)


def write_on_first(groups: list[Any], path: Path, write: Callable[[], None]) -> None:
    """Every rank of the groups returns when the file is there, or raises."""
    failure: list[str | None] = [None]
    try:
        if is_first(groups):
            write()
    except Exception as error:
        failure[0] = str(error)
        raise
    finally:
        for group in groups:
            torch.distributed.broadcast_object_list(failure, group=group, group_src=0)
    if failure[0] is not None:
        raise FileError(f"The first rank could not write {path}. {failure[0]}")
