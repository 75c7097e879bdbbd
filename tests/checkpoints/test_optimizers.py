"""Saved optimizer state reaches its own parameter, or is refused."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import pyhookext as hx
from tests.checkpoints import making
from tests.checkpoints.making import assert_refused, assert_same, net, small, trained

OPTIMIZERS = [
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.SGD, {}),
    (torch.optim.AdamW, {"amsgrad": True}),
    (torch.optim.NAdam, {}),
    (torch.optim.RMSprop, {}),
    (torch.optim.Adafactor, {}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
@pytest.mark.parametrize("way", ["ours", "gpu", "whole"])
def test_training_resumes_exactly(kind, options, way, tmp_path):
    source, model, path = small(), small(), tmp_path / "a.pt"
    saving, optimizer = trained(source, kind, **options), kind(model.parameters(), 0.5, **options)
    if way == "ours":
        hx.save_checkpoint(source, path, optimizer=saving)
    elif way == "gpu":
        state = {"state_dict": source.state_dict(), "optimizer_states": [saving.state_dict()]}
        path.write_bytes(making.saved_on("cuda:2", state))
    else:
        torch.save({"model": source, "optimizer": saving}, path)
    hx.load_checkpoint(model, path, optimizer=optimizer)
    making.step(source, saving)
    making.step(model, optimizer)
    assert_same(model, source)


@pytest.mark.parametrize("fused", [False, True])
def test_old_ids_and_steps_and_flags_from_a_gpu(fused):
    source, model = small(), small()
    saving = trained(source, fused=fused)
    state = saving.state_dict()
    ids = [140_000_000 - 72 * i for i in range(6)]
    old = {
        "state": {ids[i]: {**entry, "step": 2} for i, entry in state["state"].items()},
        "param_groups": [{**state["param_groups"][0], "params": ids, "capturable": True}],
    }
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    hx.load_checkpoint(model, {"model": source.state_dict(), "opt": old}, optimizer=optimizer)
    making.step(source, saving)
    making.step(model, optimizer)
    assert_same(model, source)
    assert optimizer.state[model.head.bias]["step"].dtype == torch.float32


@pytest.mark.parametrize("named_by", ["us", "torch"])
def test_state_follows_its_parameter_into_another_order(named_by, tmp_path):
    source, model = small(), small()
    wrapper = nn.DataParallel(source).cpu()
    saving = torch.optim.Adam(
        source.parameters() if named_by == "us" else wrapper.named_parameters()
    )
    making.step(source, saving)
    if named_by == "us":
        hx.save_checkpoint(wrapper, tmp_path / "a", optimizer=saving)
    else:
        torch.save({"model": source.state_dict(), "optimizer": saving.state_dict()}, tmp_path / "a")
    optimizer = torch.optim.Adam(list(model.parameters())[::-1])
    hx.load_checkpoint(model, tmp_path / "a", optimizer=optimizer)
    for old, new in zip(source.parameters(), model.parameters(), strict=True):
        assert_same(optimizer.state[new], saving.state[old])


def test_optimizers_that_do_not_fit():
    source, model = small(), small()
    state = {"model": source.state_dict(), "optimizer": trained(source).state_dict()}
    backwards = torch.optim.Adam(list(model.parameters())[::-1])
    assert_refused(model, state, r"of shape \(4, 3\) for 'head.bias'", optimizer=backwards)
    assert_refused(model, state, r"groups of \[6\].*has \[2\]", optimizer=trained(model.head))
    assert_refused(model, state, "another kind", optimizer=trained(model, torch.optim.SGD))
    assert_refused(model, state["model"], "has none", optimizer=trained(model))
    with pytest.raises(TypeError, match="Optimizer"):
        hx.load_checkpoint(model, state, optimizer=state["optimizer"])


def test_several_optimizers():
    source, model = small(), small()
    state = {"model": source.state_dict(), "head": trained(source.head, lr=0.1).state_dict()}
    state |= {"a": trained(source, lr=0.2).state_dict(), "b": trained(source, lr=0.3).state_dict()}
    for_head, optimizer = trained(model.head), trained(model)
    assert_refused(model, state, "'a', 'b' do.*optimizer_key", optimizer=optimizer)
    hx.load_checkpoint(model, state, optimizer=for_head)
    hx.load_checkpoint(model, state, optimizer=optimizer, optimizer_key="b")
    assert (for_head.param_groups[0]["lr"], optimizer.param_groups[0]["lr"]) == (0.1, 0.3)


def twins(order):
    return net(**{name: nn.Linear(2, 2) for name in order})


def test_positions_are_refused_once_the_layers_have_changed_places():
    source, model = twins("ab"), twins("ba")
    saving = trained(source)
    state = {"model": source.state_dict(), "optimizer": saving.state_dict()}
    assert_refused(model, state, "no names.*another order", optimizer=trained(model))
    as_saved = torch.optim.Adam([*model.a.parameters(), *model.b.parameters()])
    assert "matched by position" in str(hx.load_checkpoint(model, state, optimizer=as_saved))
    assert_same(as_saved.state[model.a.weight], saving.state[source.a.weight])


@pytest.mark.parametrize("through", [lambda path: path, hx.read_checkpoint])
def test_names_serve_beside_a_parameter_from_outside_the_model(through, tmp_path):
    source, model = twins("ab"), twins("ba")
    before, after = (net(model=each, loss=nn.PReLU()) for each in (source, model))
    saving, optimizer = trained(before), trained(after)
    hx.save_checkpoint(source, tmp_path / "a.pt", optimizer=saving)
    hx.load_checkpoint(model, through(tmp_path / "a.pt"), optimizer=optimizer)
    for name, parameter in before.named_parameters():
        assert_same(optimizer.state[after.get_parameter(name)], saving.state[parameter])


@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_state_with_groups_and_a_frozen_layer(flatten, tmp_path):
    def optimizer_of(model, lr):
        groups = [{"params": model.a.parameters()}, {"params": model.b.parameters(), "lr": lr}]
        return torch.optim.AdamW(groups)

    source, model = twins("ab"), twins("ba")
    saving, optimizer = optimizer_of(source, 0.1), optimizer_of(model, 0.5)
    making.step(source, saving)
    source.a.requires_grad_(False)
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    weights, state = get_state_dict(source, saving, options=options)
    making.distributed(tmp_path, {"app": {"model": weights, "optim": state}})
    assert_refused(model, tmp_path, "group", optimizer=trained(model, torch.optim.AdamW))
    report = hx.load_checkpoint(model, tmp_path, optimizer=optimizer)
    assert (report.candidates, report.extras) == ([], {})
    making.step(source.requires_grad_(), saving)
    making.step(model, optimizer)
    assert_same(model, source)
