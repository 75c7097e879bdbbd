"""This process's place among those of a distributed run."""

import torch.distributed as dist


def rank_and_count() -> tuple[int, int]:
    started = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if started else (0, 1)


def collective_device(group: "dist.ProcessGroup | None" = None) -> str:
    """The type of device whose tensors `group` can send, the CPU if it can."""
    types = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in types else types[0]
