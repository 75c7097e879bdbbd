"""The audit of the optimizer, in the loops and states that the scorecard does not have."""

import math

import pytest
import torch
import transformers
from torch import nn

import pyhookext as hx
from benchmarks.scorecard import tasks
from tests.support import mlp, need_transformers_5


def train(model, optimizer, steps, zero_grad=True, x=None):
    for _ in range(steps):
        if zero_grad:
            optimizer.zero_grad()
        (model(torch.randn(32, 8) if x is None else x) - 1).square().mean().backward()
        optimizer.step()


def alarms(mon):
    findings = mon.report().findings
    return [(each.kind, each.name, each.step) for each in findings if each.severity != "note"]


def test_it_changes_nothing():
    results = []
    for watch in (hx.watch, lambda *_, **__: None):
        torch.manual_seed(0)
        model = mlp()
        watch(model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        train(model, optimizer, 12, zero_grad=False)
        results.append([*model.parameters(), torch.get_rng_state()])
    assert all(map(torch.equal, *results))


def test_the_size_of_an_update_against_the_whole_tensor():
    model = nn.Linear(8, 4096)
    optimizer, before = torch.optim.SGD(model.parameters(), 3000), model.weight.detach().clone()
    mon = hx.watch(model, optimizer=optimizer)
    train(model, optimizer, 1)
    (finding,) = mon.report().findings
    exact = (model.weight.detach() - before).norm() / before.norm()
    assert (finding.kind, finding.figure) == ("large_updates", pytest.approx(float(exact), 0.2))


def test_each_group_is_judged_by_itself_from_the_step_in_which_its_rate_changed():
    for rate, kind in ((5, "large_updates"), (0, "no_updates")):
        model = mlp()
        optimizer = torch.optim.Adam([{"params": x.parameters()} for x in (model.fc1, model.fc2)])
        mon = hx.watch(model, optimizer=optimizer)
        train(model, optimizer, 50)
        optimizer.param_groups[1]["lr"] = rate
        train(model, optimizer, 6)
        assert alarms(mon) == [(kind, "fc2.weight", 50)]


def test_a_finding_goes_when_its_fault_is_mended():
    model = mlp()
    optimizer = torch.optim.Adam(model.fc2.parameters(), 0)
    mon = hx.watch(model, optimizer=optimizer)
    train(model, optimizer, 8)
    assert {each[0] for each in alarms(mon)} == {"no_updates", "not_in_optimizer"}
    optimizer.param_groups[0]["lr"] = 1e-3
    optimizer.add_param_group({"params": model.fc1.parameters(), "lr": 1e-3})
    train(model, optimizer, 2)
    assert alarms(mon) == []


def test_conclusions_resume_with_the_run_and_go_with_a_reset():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with hx.watch(model, optimizer=optimizer) as first:
        train(model, optimizer, 5, zero_grad=False)
    second = hx.watch(model, optimizer=optimizer)
    second.load_state_dict(first.state_dict())
    train(model, optimizer, 5)
    assert alarms(second) == alarms(first) == [("stale_gradients", "fc1.bias", 1)]
    second.reset()
    train(model, optimizer, 5)
    assert alarms(second) == []


def test_gradients_that_are_cleared_before_the_step():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    mon = hx.watch(model, optimizer=optimizer)
    for _ in range(5):
        model(torch.randn(32, 8)).sum().backward()
        optimizer.zero_grad()
        optimizer.step()
    assert alarms(mon) == [("no_gradient", "fc2", 0)]
    assert "between backward() and step()" in str(mon.report().findings[0])


def test_a_cut_behind_gradients_that_are_zeroed_in_place():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    mon = hx.watch(model, optimizer=optimizer)
    for step in range(45):
        optimizer.zero_grad(set_to_none=False)
        hidden = model.act(model.fc1(torch.randn(32, 8)))
        model.fc2(hidden if step < 20 else hidden.detach()).square().mean().backward()
        optimizer.step()
    assert alarms(mon) == [("no_gradient", "fc1", 20)]


def test_a_large_embedding_that_was_left_out():
    model = nn.Sequential(nn.Embedding(50_000, 8), mlp())
    optimizer = torch.optim.Adam(model[1].parameters())
    mon = hx.watch(model, optimizer=optimizer)
    train(model, optimizer, 4, x=torch.arange(5, 9))
    assert alarms(mon) == [("not_in_optimizer", "0.weight", 0)]


def test_an_optimizer_of_master_copies():
    model = nn.Sequential(nn.LayerNorm(8), mlp()).bfloat16()
    copies = {each: each.detach().float().requires_grad_() for each in model.parameters()}
    optimizer = torch.optim.Adam(copies.values(), 1e-4)
    mon = hx.watch(model, optimizer=optimizer)
    for _ in range(8):
        model.zero_grad()
        model(torch.randn(32, 8).bfloat16()).square().mean().backward()
        for weight, copy in copies.items():
            copy.grad = weight.grad.float()
        optimizer.step()
        for weight, copy in copies.items():
            weight.data.copy_(copy)
    assert (model[0].weight == 1).all()
    assert alarms(mon) == []


def test_parameters_that_cannot_be_sampled():
    model = mlp()
    model.expanded = nn.Parameter(torch.ones(1).expand(999))
    model.complex = nn.Parameter(torch.ones(9, dtype=torch.complex64))
    model.empty, model.lazy = nn.Parameter(torch.ones(0)), nn.UninitializedParameter()
    optimizer = torch.optim.Adam(model.parameters())
    mon = hx.watch(model, optimizer=optimizer)
    train(model, optimizer, 3)
    assert alarms(mon) == []


def test_skipped_steps_are_no_fault_of_the_optimizer():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    mon = hx.watch(model, optimizer=optimizer, on_nonfinite="skip")
    with pytest.warns(hx.Notice):
        train(model, optimizer, 8, x=torch.full((4, 8), math.nan))
    assert alarms(mon) == [("nonfinite", "", 0)]
    train(model, optimizer, 8)
    assert alarms(mon) == [("nonfinite", "", 0)]


def test_a_compiled_model():
    model = mlp().append(nn.Dropout()).eval()
    optimizer = torch.optim.Adam(model.fc2.parameters())
    mon = hx.watch(model, optimizer=optimizer)
    train(torch.compile(model, backend="aot_eager", fullgraph=True), optimizer, 5, zero_grad=False)
    assert {each[0] for each in alarms(mon)} == {"not_in_optimizer", "stale_gradients", "eval_mode"}


def test_a_router_collapses_among_experts_that_share_one_tensor():
    need_transformers_5()
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**tasks.TINY_LM))
    optimizer, block = torch.optim.Adam(model.parameters(), 1e-4), model.model.layers[1]
    mon = hx.watch(model, optimizer=optimizer)
    for step in range(22):
        if step == 10:
            block.mlp.gate.weight.requires_grad_(False).zero_()
        optimizer.zero_grad()
        model(input_ids=(ids := tasks.tokens()), labels=ids).loss.backward()
        optimizer.step()
    ((kind, name, step),) = (each for each in alarms(mon) if each[0] != "dead")
    assert (kind, name) == ("stopped_firing", "model.layers.1.mlp.experts")
    assert 10 <= step < 15
