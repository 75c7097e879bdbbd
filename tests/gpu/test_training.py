"""The set-ups that people train in, on a real GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pyhookext as hx
from pyhookext.monitor import ranks
from tests.log.making import assert_same
from tests.reference import assert_stats
from tests.support import mlp

pytestmark = pytest.mark.needs_cuda


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled(mode):
    torch.compiler.reset()
    model, outputs = mlp().cuda(), []
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    at = ("output", "grad_output")
    with hx.watch(model, optimizer=optimizer) as mon, hx.capture(model, "fc2", at=at) as acts:
        for _ in range(6):
            optimizer.zero_grad()
            output = compiled(torch.randn(32, 8, device="cuda"))
            outputs.append(output.detach().clone())
            output.square().sum().backward()
            optimizer.step()
    assert_stats(mon["fc2"], *outputs)
    assert_stats(mon.at("grad_output")["fc2"], 2 * torch.cat(outputs))
    assert mon.history("act", "grad_output")["count"].tolist() == [32 * 16] * 6
    assert torch.equal(acts["fc2"], outputs[-1])
    assert torch.equal(acts.at("grad_output")["fc2"], 2 * outputs[-1])


@pytest.mark.parametrize("hardware", ["cuda"], indirect=True)
def test_autocast_with_a_scaler_and_a_fused_optimizer(hardware):
    model, x = nn.Linear(4, 4).cuda(), torch.ones(1, 4, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=2.0**17)
    mon = hx.watch(model, at=("grad_output", "param_grad"), optimizer=optimizer, scaler=scaler)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(x).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    with hardware.forbid_syncs():
        for _ in range(3):
            step()
    assert mon.history("")["posinf"].tolist() == [4, 4, 0, 0]
    assert mon.history("")["mean"][2:].tolist() == [1, 1]
    assert mon.history("bias", "param_grad")["mean"][2:].tolist() == [1, 1]
    assert mon.first_nonfinite() is None


def test_a_model_that_moves_between_devices():
    model, x, outputs = mlp(), torch.randn(4, 8), []
    with hx.watch(model, "fc2") as mon, hx.capture(model, "fc2", last=3) as acts:
        for device in ("cpu", "cuda", "cpu"):
            outputs.append(model.to(device)(x.to(device)).detach())
            mon.step()
    assert_stats(mon["fc2"], *outputs)
    assert mon.history("fc2")["step"].tolist() == [0, 1, 2]
    torch.testing.assert_close(acts.recent("fc2"), outputs, rtol=0, atol=0)


def test_records_travel_over_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        assert ranks._exchange([b"a record"]) == [b"a record"]
    finally:
        dist.destroy_process_group()


def test_a_log_holds_what_the_monitor_does(tmp_path):
    model = mlp().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with hx.watch(model, optimizer=optimizer, log=tmp_path, channel_dim=-1) as mon:
        for step in range(20):
            optimizer.zero_grad()
            model(torch.randn(32, 8, device="cuda")).square().mean().backward()
            optimizer.step()
            if step == 7:
                mon.state_dict()
    assert_same(hx.open_run(tmp_path), mon.report())
