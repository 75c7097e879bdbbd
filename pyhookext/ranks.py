"""This process's place among those of a distributed run."""

import torch.distributed as dist


def rank_and_count() -> tuple[int, int]:
    started = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if started else (0, 1)
