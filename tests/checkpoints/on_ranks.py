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
from torch.distributed.fsdp import fully_shard

import pyhookext as hx
from pyhookext.checkpoints import ranks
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


def both_ways(wrap, folder, rank):
    name = wrap.__name__
    model, optimizer = after(2, wrap(build(0)))
    for epoch in range(2):
        hx.save_checkpoint(model, folder / f"{name}.pt", optimizer=optimizer, by=(rank, epoch))
        assert hx.read_checkpoint(folder / f"{name}.pt").extras["by"] == (0, epoch)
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


def main(folder, rank):
    distributed.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=60),
    )
    ranks._PATIENCE_SECONDS = 60
    both_ways(replicated, folder, rank)
    both_ways(sharded, folder, rank)

    model = replicated(build(0))
    if rank == 0:
        hx.save_checkpoint(model, folder / "alone.pt")
        torch.save(model, folder / "whole.pt")
    ranks._PATIENCE_SECONDS = 0.1
    hx.save_checkpoint(model, folder / f"rank{rank}.pt")

    with torch.device("meta"):
        model = build(1)
    hx.load_checkpoint(sharded(model), folder / f"rank{rank}.pt")
    model, optimizer = after(2, model)
    weights, state = get_state_dict(model, optimizer)
    checkpoint.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "distributed")
    torch.save(model.state_dict(), folder / f"shard{rank}.pt")
    gathered = build(1)
    hx.load_checkpoint(gathered, model.state_dict())
    assert_same(gathered, torch.load(folder / "sharded.pt")["model"])
    assert hx.placement(model).tensors[0].bytes == (3 - rank) * 3 * 4
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
