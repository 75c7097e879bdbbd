"""What each of two gloo processes runs for test_processes.py."""

import datetime
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import pyhookext as hx
from pyhookext.errors import Notice
from tests.store.making import failing_after

# Eleven do not divide between two ranks, so the sampler repeats one.
DATA = torch.linspace(-2, 2, 44).view(11, 4)


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def resumed_unevenly(model, batches, folder, rank):
    """The first rank has stored more than the second when they go on."""
    hx.collect(model, batches, "1", folder, shard_bytes=1)
    distributed.barrier()
    manifest = folder / f"rank-{rank:05}" / "manifest.jsonl"
    manifest.write_text("".join(manifest.read_text().splitlines(keepends=True)[: 3 - rank]))
    distributed.barrier()
    assert len(hx.collect(model, batches, "1", folder)["1"]) == len(DATA)


def main(folder, rank):
    warnings.simplefilter("error", Notice)
    warnings.filterwarnings("ignore", "collect runs whole forward passes")
    distributed.init_process_group(
        "gloo",
        init_method=(folder / "meeting").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=60),
    )
    loader = DataLoader(DATA, 2, sampler=DistributedSampler(DATA, shuffle=True))
    model = nn.parallel.DistributedDataParallel(build())
    resumed_unevenly(model, loader, folder / "replicated", rank)

    # The second rank has fewer batches, and fails at first.
    batches = DATA[rank::2].split(1)
    if rank:
        with pytest.raises(RuntimeError, match="the loader failed"):
            hx.collect(model, failing_after(2, batches), "1", folder / "by_hand")
    assert hx.collect(model, batches, "1", folder / "by_hand").finished
    assert hx.collect(model, [] if rank else [DATA], "1", folder / "one_idle").finished
    if not rank:
        hx.collect(model, [DATA], "1", folder / "alone", all_ranks=False)
    with pytest.warns(Notice, match="same batches"):
        hx.collect(model, [DATA], "1", folder / "twice")
    with pytest.warns(Notice, match="different weights"):
        hx.collect(build(rank), batches, "1", folder / "unlike")
    model(DATA).sum().backward()

    model, mesh = build(), init_device_mesh("cpu", (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    resumed_unevenly(model, loader, folder / "sharded", rank)
    model(DATA).sum().backward()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
