"""Run by torchrun. Each rank checks the merged report against one plain process's tensors."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import pyhookext as hx
from tests.monitor import audit_worker, sharded_worker
from tests.monitor.guard import on_ranks
from tests.reference import figures_of, values_of
from tests.support import mlp

ATS = ("output", "grad_output", "param", "param_grad", "param_update")


def assert_near(stats, tensors):
    expected = figures_of(values_of(*tensors))
    assert stats.count == expected["count"] == stats.histogram.counts.sum()
    names = ("mean", "std", "min", "max", "l1", "l2")
    found = [getattr(stats, name) for name in names]
    assert_close(found, [expected[name] for name in names], rtol=1e-9, atol=1e-12)


def one_process(model, batches, ranks):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.01), {at: [] for at in ATS}
    for batch in batches:
        optimizer.zero_grad()
        hidden = model.fc1(batch)
        hidden.retain_grad()
        (model.fc2(hidden.relu()).square().sum() / ranks).backward()
        before = model.fc1.weight.detach().clone()
        optimizer.step()
        update = model.fc1.weight.detach() - before
        step = hidden, hidden.grad * ranks, before, model.fc1.weight.grad, update
        for at, tensor in zip(ATS, step, strict=True):
            seen[at].append(tensor)
    return seen


def check(wrap, rank, ranks):
    torch.manual_seed(0)
    sizes = [n + 1 for n in range(ranks)]
    model, batches = mlp().double(), torch.randn(3, sum(sizes), 8, dtype=torch.float64)
    expected = one_process(copy.deepcopy(model), batches, ranks)
    model = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    mon = hx.watch(model, at=ATS, optimizer=optimizer, channel_dim="auto")
    acts = hx.capture(model, "fc1")
    for step, batch in enumerate(batches):
        if step == 1:  # As when every rank resumes from the file that one of them wrote.
            mon.load_state_dict(mon.state_dict(all_ranks=True))
        optimizer.zero_grad()
        model(batch.split(sizes)[rank]).square().sum().backward()
        mon.tap(f"only on {rank}", torch.full((2,), torch.nan if step == rank == 1 else rank))
        optimizer.step()
    assert_close(acts["fc1"], expected["output"][-1].split(sizes)[rank])

    group = dist.group.WORLD
    before = group._get_sequence_number_for_group()
    report = mon.report(all_ranks=True)
    assert group._get_sequence_number_for_group() - before == 4
    for at, tensors in expected.items():
        name = "fc1.weight" if at.startswith("param") else "fc1"
        assert_near(report.at(at)[name], tensors)
        assert_close(report.history(name, at)["l2"], torch.stack([x.norm() for x in tensors]))
    assert_close(report["fc1"].channels.mean, torch.cat(expected["output"]).mean(0))
    assert [report[f"only on {n}"].max for n in range(ranks)] == list(range(ranks))
    assert str(report.first_nonfinite()) == "the output of 'only on 1', in step 1"


def sharded(mesh, compile_layer=False):
    def wrap(model):
        if compile_layer:
            model.fc1 = torch.compile(checkpoint_wrapper(model.fc1), backend="aot_eager")
        for module in (model.fc1, model):
            fully_shard(module, mesh=mesh)
        return model

    return wrap


def compiled_ddp(model):
    # Buckets this small make the compiler cut the graph between the layers.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
    return torch.compile(wrapped)


if __name__ == "__main__":
    # Ranks that wait for each other in vain must fail the test, not hold it for half an hour.
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    count = dist.get_world_size()
    meshes = [init_device_mesh("cpu", (count,))]
    if count == 4:
        meshes.append(init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))
    compiled = [compiled_ddp, sharded(meshes[0], compile_layer=True)] if count == 2 else []
    for wrapping in (nn.parallel.DistributedDataParallel, *map(sharded, meshes), *compiled):
        check(wrapping, dist.get_rank(), count)
    sharded_worker.check_all()
    on_ranks.check_all()
    if count == 2:
        audit_worker.check_audit()
    print("checked", flush=True)
    dist.barrier()
    dist.destroy_process_group()
