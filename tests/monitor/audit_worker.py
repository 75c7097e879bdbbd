"""Part of ranks_worker.py. The audit under DDP and FSDP2, which keep gradients their own way."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pyhookext as hx
from tests.support import mlp


def kinds_found(model, clear, **options):
    optimizer = torch.optim.Adam(model.parameters(), **options)
    with hx.watch(model, optimizer=optimizer) as mon:
        for _ in range(6):
            clear(optimizer)
            for _ in range(2):
                model(torch.randn(32, 8)).square().mean().backward()
            optimizer.step()
    return [each.kind for each in mon.report(all_ranks=True).findings if each.severity != "note"]


def check_audit():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for make in (
        lambda: DistributedDataParallel(mlp(), gradient_as_bucket_view=True),
        lambda: fully_shard(mlp(), mesh=mesh),
    ):
        assert kinds_found(make(), lambda x: x.zero_grad()) == []
        for foreach in (True, False):
            assert kinds_found(make(), lambda x: x.zero_grad(False), foreach=foreach) == []
        assert kinds_found(make(), lambda _: None) == ["stale_gradients"]
        assert kinds_found(make(), lambda x: x.zero_grad(), lr=1) == ["large_updates"]
        assert kinds_found(make(), lambda x: x.zero_grad(), lr=0) == ["no_updates"]
