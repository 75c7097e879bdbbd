"""What each of two gloo processes runs for test_ranks.py."""

import datetime
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pyhookext as hx
from tests.checkpoints.making import assert_same, net


def build(seed):
    torch.manual_seed(seed)
    # Five rows do not divide evenly, and one leaves the second rank with none.
    return net(body=nn.Linear(3, 5), act=nn.Tanh(), head=nn.Linear(5, 1))


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.linspace(-1, 1, 12).view(4, 3)).square().sum().backward()
    optimizer.step()


def after(steps, model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        train(model, optimizer)
    return model, optimizer


def replicated(model):
    return nn.parallel.DistributedDataParallel(model)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.body, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def offloaded(model):
    policy = CPUOffloadPolicy(pin_memory=False)
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)), offload_policy=policy)


def flattened(model, **options):
    options["device_id"] = torch.device("cpu")
    model.body = FullyShardedDataParallel(model.body, **options)
    return FullyShardedDataParallel(model, **options)


def flattened_with_original_parameters(model):
    model = flattened(model, use_orig_params=True)
    FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    return model


def tensor_parallel(model):
    plan = {"body": ColwiseParallel(use_local_output=False), "head": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


WAYS = [
    replicated,
    sharded,
    offloaded,
    flattened,
    flattened_with_original_parameters,
    tensor_parallel,
]


def both_ways(wrap, folder, rank):
    name = wrap.__name__
    model, optimizer = after(2, wrap(build(0)))
    for epoch in range(2):
        hx.save_checkpoint(model, folder / f"{name}.pt", optimizer=optimizer, by=(rank, epoch))
        by = hx.read_checkpoint(folder / f"{name}.pt").extras["by"]
        assert by in ([(0, epoch), (1, epoch)] if wrap is replicated else [(0, epoch)])
        distributed.barrier()
    hx.save_checkpoint(model, folder / f"{name}.safetensors")
    with pytest.raises(hx.Error, match="not a regular file"):
        hx.save_checkpoint(model, folder)
    train(model, optimizer)
    hx.save_checkpoint(model, folder / f"{name}-continued.pt")

    resumed, optimizer = after(0, wrap(build(1)))
    hx.load_checkpoint(resumed, folder / f"{name}.pt", optimizer=optimizer)
    train(resumed, optimizer)
    hx.save_checkpoint(resumed, folder / f"{name}-resumed.pt")

    # From a file of one process, whose optimizer's state has no names.
    resumed, optimizer = after(0, wrap(build(1)))
    plain = [each.state_dict() for each in after(2, build(0))]
    hx.load_checkpoint(resumed, {"model": plain[0], "optimizer": plain[1]}, optimizer=optimizer)
    train(resumed, optimizer)
    hx.save_checkpoint(resumed, folder / f"{name}-from-plain.pt")


def main(folder, rank):
    distributed.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=60),
    )
    for wrap in WAYS:
        both_ways(wrap, folder, rank)

    model = replicated(build(0))
    if rank == 0:
        hx.save_checkpoint(model, folder / "alone.pt")
        torch.save(model, folder / "whole.pt")
    hx.save_checkpoint(model, folder / f"rank{rank}.pt")

    # The first rank has saved here alone, and then comes last.
    for turn, saver in enumerate((0, 1, 0)):
        if rank == saver:
            hx.save_checkpoint(model, folder / "late.pt", turn=turn)
            assert hx.read_checkpoint(folder / "late.pt").extras == {"turn": turn}
        distributed.barrier()

    with torch.device("meta"):
        model = build(1)
    hx.load_checkpoint(sharded(model), folder / f"rank{rank}.pt")
    model, optimizer = after(2, model)
    weights, state = get_state_dict(model, optimizer)
    checkpoint.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "distributed")
    everything = {"model": weights, "optimizer": state, "by": rank}
    checkpoint.save(everything, checkpoint_id=folder / "uncoordinated", use_collectives=False)
    torch.save(model.state_dict(), folder / f"shard{rank}.pt")
    gathered = build(1)
    hx.load_checkpoint(gathered, model.state_dict())
    assert_same(gathered, torch.load(folder / "sharded.pt")["model"])
    assert hx.placement(model).tensors[0].bytes == (3 - rank) * 3 * 4
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
