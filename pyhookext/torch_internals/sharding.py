"""The private interfaces of DTensor, FSDP1 and FSDP2 that tell which rank holds what."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn


class FlatPiece(NamedTuple):
    """What this rank holds of one parameter that FSDP1 has flattened."""

    module: nn.Module
    attribute: str
    # Within the rank's flat parameter.
    elements: slice
    # Where the piece starts in the whole parameter, or -1 if the rank holds none of it.
    start: int


def flat_pieces(tensor: Any) -> Iterator[FlatPiece]:
    """Nothing, unless `tensor` is the flat parameter of an FSDP1 unit."""
    shards = getattr(tensor, "_shard_param_infos", ())
    for info, shard in zip(getattr(tensor, "_param_infos", ()), shards, strict=False):
        offset, size = shard.offset_in_shard or 0, shard.numel_in_shard or 0
        start = shard.intra_param_start_idx if shard.in_shard else -1
        yield FlatPiece(info.module, info.param_name, slice(offset, offset + size), start)


def wrappers_flat_pieces(model: nn.Module) -> Iterator[FlatPiece]:
    """Those of every FSDP1 wrapper in `model`, also with `use_orig_params`."""
    for module in model.modules():
        yield from flat_pieces(getattr(vars(module).get("_handle"), "flat_param", None))


def is_flattened(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False)


def is_distributed(model: nn.Module) -> bool:
    """Whether a pass through `model` needs other ranks. A DDP wrapper around it does not count."""
    spread = (
        hasattr(x, "placements") or is_flattened(x) or any(flat_pieces(x))
        for x in model.parameters()
    )
    wrapped = (
        isinstance(x, nn.parallel.DistributedDataParallel) or hasattr(type(x), "_get_fsdp_state")
        for x in model.modules()
    )
    return any(spread) or any(wrapped)


def is_partial(tensor: Tensor) -> bool:
    """Whether this is a DTensor whose values exist only as a sum over ranks."""
    return any(each.is_partial() for each in getattr(tensor, "placements", ()))


def is_sharded(tensor: Tensor, dim: int) -> bool:
    return any(getattr(each, "dim", None) == dim for each in getattr(tensor, "placements", ()))


def dtensor_part(tensor: Any) -> tuple[int, ...] | None:
    """The first rank of a DTensor's mesh, then this rank's place in each sharded dimension."""
    if not hasattr(tensor, "placements"):
        return None
    mesh = tensor.device_mesh
    pairs = zip(tensor.placements, mesh.get_coordinate() or (), strict=False)
    return int(mesh.mesh.min()), *(place for each, place in pairs if not each.is_replicate())


def tensor_parallel_leader(model: nn.Module) -> int | None:
    """The first of the ranks that split this model's layers among them, and so share a batch."""
    if "torch.distributed.tensor" not in sys.modules or not dist.is_initialized():
        return None
    data_parallel = {rank for mesh in _fsdp2_meshes(model) for rank in mesh.mesh.flatten().tolist()}
    meshes: set[Any] = {getattr(each, "device_mesh", None) for each in model.parameters()}
    peers = {dist.get_rank()}
    for mesh in meshes - {None}:
        for group in mesh.get_all_groups():
            peers |= set(dist.get_process_group_ranks(group)) - data_parallel
    return min(peers) if len(peers) > 1 else None


def _fsdp2_meshes(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if get_state := getattr(type(module), "_get_fsdp_state", None):
            state = get_state(module)
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            yield from (group.mesh_info.mesh for group in groups if group)
