"""Part of ranks_worker.py. FSDP1 and tensor parallelism must give the unsharded model's figures."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import pyhookext as hx
from tests.support import mlp

PARAMETER_ATS = ("param", "param_grad", "param_grad_unclipped", "param_update")
ATS = ("output", "grad_output", *PARAMETER_ATS)


def trained(model, batches, copies=1, watched=None):
    """`copies` is the number of ranks over which gradients are averaged."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    mon = hx.watch(watched or model, at=ATS, optimizer=optimizer, on_nonfinite="raise")
    for x in batches:
        optimizer.zero_grad()
        (model(x).square().sum() * copies).backward()
        optimizer.step()
    return mon


def assert_same(found, expected, ats, but=()):
    for at in ats:
        assert set(found.at(at)) == set(expected.at(at)) - (set(but) if "grad" in at else set())
        for name, stats in found.at(at).items():
            other = expected.at(at)[name]
            assert stats.count == other.count == stats.histogram.counts.sum(), (name, at)
            for figure in ("l2", "l1", "min", "max"):
                assert getattr(stats, figure) == pytest.approx(getattr(other, figure)), (name, at)


def fsdp1(rank, count):
    for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD):
        for original, nested in ((True, True), (False, True), (False, False), (True, False)):
            torch.manual_seed(0)
            model, batches = mlp().double(), torch.randn(2, 4, 8, dtype=torch.float64)
            expected = trained(copy.deepcopy(model), batches).report()
            wrapped = FullyShardedDataParallel(
                model,
                sharding_strategy=strategy,
                use_orig_params=original,
                device_id=torch.device("cpu"),
                auto_wrap_policy=ModuleWrapPolicy([nn.Linear]) if nested else None,
            )
            inner = strategy is ShardingStrategy.FULL_SHARD and not nested
            mon = trained(wrapped, batches.chunk(count, 1)[rank], count, inner and model)
            assert_same(mon.report(all_ranks=True), expected, ("output", *PARAMETER_ATS))


def tensor_parallel(mesh, data_mesh=None):
    for local in (True, False):
        torch.manual_seed(0)
        model, batches = mlp().double(), torch.randn(2, 4, 8, dtype=torch.float64)
        expected = trained(copy.deepcopy(model), batches).report()
        plan = {"fc1": ColwiseParallel(use_local_output=local), "fc2": RowwiseParallel()}
        parallelize_module(model, mesh, plan)
        copies = data_mesh.size() if data_mesh else 1
        if data_mesh:
            fully_shard(model, mesh=data_mesh)
            batches = batches.chunk(copies, 1)[data_mesh.get_local_rank()]
        found = trained(model, batches, copies).report(all_ranks=True)
        assert_same(found, expected, [at for at in ATS if at != "grad_output" or copies == 1])


def sequence_parallel(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), nn.LayerNorm(8), *mlp()).double()
    batches = torch.randn(2, 2, 4, 8, dtype=torch.float64)
    expected = trained(copy.deepcopy(model), batches).report()
    plan = {
        "0": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1)),
        "4": RowwiseParallel(),
    }
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        found = trained(parallelize_module(model, mesh, plan), batches).report(all_ranks=True)
    assert sum("Partial" in str(each.message) for each in told) == 1
    assert_same(found, expected, ATS, but=("1.weight", "1.bias"))
    with pytest.raises(KeyError, match="sum over the ranks"):
        found.at("param_grad")["1.weight"]


def check_all():
    rank, count = dist.get_rank(), dist.get_world_size()
    if count == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        tensor_parallel(mesh["tensor"], mesh["data"])
        return
    fsdp1(rank, count)
    mesh = init_device_mesh("cpu", (count,))
    tensor_parallel(mesh)
    sequence_parallel(mesh)
