"""Run on each rank of the tests' process group. A bad batch reaches the last rank alone."""

import copy
import gc
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.incidents.making import Net, assert_identical, batch, sound, train, watched


class FiniteGradients(Net):
    """Returns NaN that no gradient shows, so that only its own rank sees it."""

    def forward(self, x):
        output = super().forward(x.nan_to_num())
        if output.requires_grad:
            output.register_hook(torch.nan_to_num)
        return output + 0 * x[:, :1]


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def skipping_alike(wrap, kind, is_last):
    torch.manual_seed(0)
    model = kind()
    model, reference = wrap(copy.deepcopy(model)), wrap(model)
    torch.manual_seed(dist.get_rank())
    good, (x, y) = sound(14), batch()
    train(reference, torch.optim.Adam(reference.parameters(), lr=0.003), good)
    optimizer, mon = watched(model, on_nonfinite="skip", on_spike="skip", explain=True)
    bad = [batch(3 if is_last else None), (x, y * (1000 if is_last else 1))]
    train(model, optimizer, [*good[:12], *bad, *good[12:]])
    assert_identical(*([local(x) for x in each.parameters()] for each in (model, reference)))
    assert [(x.kind, x.step) for x in mon.incidents] == [("nonfinite", 12), ("spike", 13)]
    (found,) = [x for x in mon.report(all_ranks=True).incidents if x.kind == "nonfinite"]
    assert (found.phase, found.samples, found.rank) == ("input", (3,), dist.get_world_size() - 1)
    assert is_last or f"ank {found.rank}" in str(mon.incidents[0])
    mon.close()


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def no_rank_waits_in_vain(rank):
    model = DistributedDataParallel(Net())
    optimizer = torch.optim.Adam(model.parameters())
    if rank == 0:
        optimizer, mon = watched(model.module, on_nonfinite="skip")
        train(model, optimizer, sound(2))
        with pytest.raises(FloatingPointError, match="Watch on every"):
            train(model, optimizer, [batch(0, math.inf)])
        mon.close()
    else:
        train(model, optimizer, sound(3))

    for wrap in (DistributedDataParallel, lambda x: x):
        model = wrap(Net())
        optimizer, mon = watched(model, on_nonfinite="raise")
        with Join([model]) if wrap is DistributedDataParallel else mon:
            train(model, optimizer, sound(2 + rank))
        mon.close()


def beside_other_monitors(rank, is_last):
    """One was never closed and lives longer on some ranks. Another is the first rank's alone."""
    model = DistributedDataParallel(Net())
    optimizer, forgotten = watched(model, on_nonfinite="raise")
    train(model, optimizer, sound(2))
    if rank == 0:
        del model, optimizer, forgotten
        gc.collect()
    skipping_alike(DistributedDataParallel, Net, is_last)

    with watched(torch.nn.Linear(2, 2), on_nonfinite="raise")[1] if rank == 0 else nullcontext():
        skipping_alike(DistributedDataParallel, Net, is_last)


def attached_after_the_backward_pass(is_last):
    model = DistributedDataParallel(FiniteGradients())
    model(batch()[0]).sum().backward()
    optimizer, mon = watched(model.module, on_nonfinite="skip")
    optimizer.step()
    train(model, optimizer, [batch(3 if is_last else None)])
    assert [(x.step, x.skipped) for x in mon.incidents] == [(1, True)]
    mon.close()


def check_all():
    rank = dist.get_rank()
    is_last = rank == dist.get_world_size() - 1
    beside_other_monitors(rank, is_last)
    attached_after_the_backward_pass(is_last)
    for wrap in (DistributedDataParallel, sharded):
        for kind in (Net, FiniteGradients):
            skipping_alike(wrap, kind, is_last)
    no_rank_waits_in_vain(rank)
