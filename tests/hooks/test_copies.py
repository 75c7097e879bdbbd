"""Copies, pickles and exports of an observed model carry nothing of ours."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.support import ALL_ATS, hook_count, mlp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_a_copy_has_no_hook_of_ours_and_can_be_scripted(observe):
    model, x = mlp(), torch.randn(3, 8)
    with observe(model, None, ALL_ATS):
        assert b"pyhookext" not in pickle.dumps(model)
        twin = copy.deepcopy(model)
        with pytest.raises(AttributeError, match=r"Script copy\.deepcopy"):
            torch.jit.script(model)
    assert hook_count(twin) == 0
    for each in (twin, model):
        assert torch.equal(torch.jit.script(each)(x), model(x))


def test_a_copy_keeps_the_users_own_hooks(observe):
    model, x = nn.Sequential(nn.Tanh()), torch.randn(3)
    with observe(model, None, ALL_ATS):
        model[0].register_forward_hook(lambda m, args, kwargs, y: 2 * y, with_kwargs=True)
        twin = copy.deepcopy(model)
    assert torch.equal(twin(x), 2 * x.tanh())


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export(observe, strict):
    model, x = mlp(), torch.randn(3, 8)
    with observe(model, None, ALL_ATS) as seen:
        output = model(x)
        program = torch.export.export(model, (x,), strict=strict)
    assert "pyhookext" not in str(program.graph)
    torch.export.save(program, io.BytesIO())
    assert torch.equal(program.module()(x), output)
    seen.check("fc2", "output", output)


def test_tracing(observe):
    model, x = mlp(), torch.randn(3, 8)
    with observe(model, None, ALL_ATS) as seen:
        output = model(x)
        graph_module = torch.fx.symbolic_trace(nn.Sequential(model))
        seen.check("fc2", "output", output)
        with pytest.warns(hx.Notice, match=r"jit\.trace"):
            traced = torch.jit.trace(model, x)
    assert "pyhookext" not in graph_module.code + str(traced.inlined_graph)
    for each in (traced, torch.jit.script(graph_module)):
        assert torch.equal(each(-x), model(-x))


def test_a_hooked_model_that_version_1_pickled():
    """It was watched and hooked, and holds a capture and a hook of its first layer."""
    model = torch.load(Path(__file__).parent / "stored/hooked_model_v1.pt", weights_only=False)
    x = torch.randn(3, 2)
    expected = nn.functional.linear(x, *model.parameters())
    for each in (copy.deepcopy(model), model):
        each(x).sum().backward()
        assert torch.equal(each.acts["0"], expected)
        torch.testing.assert_close(each.acts.at("grad_output")["0"], 1 - expected.tanh() ** 2)
        each.acts.close()
        each.handle.close()
        each(-x)
        assert torch.equal(each.acts["0"], expected)


def test_copies_are_inert_and_run_on_their_own_weights(observe):
    model, x = mlp(), torch.randn(20_000, 8)
    with observe(model, "fc1") as seen:
        expected = model.fc1(x)
        saved = io.BytesIO()
        torch.save(model, saved)
        assert saved.tell() < 20_000
        saved.seek(0)
        for twin in (copy.deepcopy(model), torch.load(saved, weights_only=False)):
            nn.init.zeros_(twin.fc2.weight)
            assert torch.equal(twin(x[:1])[0], twin.fc2.bias)
    seen.check("fc1", "output", expected)
