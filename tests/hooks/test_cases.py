"""The ways in which plain hooks go wrong, for every entry point."""

import copy
import dataclasses
import functools
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpoints

from tests.support import ALL_ATS, Apply, hook_count, mlp


def gradients(loss, *tensors):
    return torch.autograd.grad(loss, tensors)


def test_in_place_relu_after_batch_norm(observe):
    model, x = nn.Sequential(nn.BatchNorm1d(5), nn.ReLU(inplace=True)), torch.randn(9, 5)
    before = model[0](x)
    after = before.relu()
    before_grad, after_grad = gradients(after.square().sum() + after.sum(), before, after)
    with observe(model, None, ALL_ATS) as seen:
        output = model(x)
        (output.square().sum() + output.sum()).backward()
    seen.check("0", "output", before)
    seen.check("1", "input", before)
    seen.check("1", "output", after)
    seen.check("0", "grad_output", before_grad)
    seen.check("1", "grad_input", before_grad)
    seen.check("1", "grad_output", after_grad)


def test_a_view_changed_in_place_gets_its_gradient(observe):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True)), torch.randn(2, 3, 4)
    hidden = model[0](x)
    assert hidden._base is not None
    (expected,) = gradients(hidden.relu().square().sum(), hidden)
    with observe(model, None, ("grad_output", "grad_input")) as seen:
        model(x).square().sum().backward()
    seen.check("0", "grad_output", expected)
    seen.check("1", "grad_input", expected)


def test_a_partial_view_changed_in_place_is_missing_and_still_an_alias(observe):
    head, x = Apply(lambda x: x[:2]), torch.ones(4, requires_grad=True)
    with observe(head, "", "grad_output") as seen:
        whole = x * 1
        head(whole).mul_(3)
        whole.sum().backward()
    assert whole.tolist() == x.grad.tolist() == [3, 3, 1, 1]
    seen.check_missing("", "grad_output", "changed in place")


def test_a_view_changed_through_an_alias(observe):
    def layer(x):
        base = x * 1
        view = base[:2]
        base.mul_(2)
        return view

    model, x = Apply(layer), torch.ones(4, requires_grad=True)
    with observe(model, "", ("output", "grad_output")) as seen:
        (5 * model(x)).sum().backward()
    seen.check("", "output", torch.full((2,), 2.0))
    seen.check("", "grad_output", torch.full((2,), 5.0))


def save_matmuls(context, op, *args, **kwargs):
    policy = checkpoints.CheckpointPolicy
    saved = op in (torch.ops.aten.addmm.default, torch.ops.aten.clone.default)
    return policy.MUST_SAVE if saved else policy.PREFER_RECOMPUTE


REENTRANT = functools.partial(checkpoints.checkpoint, use_reentrant=True)
PLAIN = functools.partial(checkpoints.checkpoint, use_reentrant=False)
SELECTIVE = functools.partial(
    PLAIN, context_fn=lambda: checkpoints.create_selective_checkpoint_contexts(save_matmuls)
)


def direct(function, x):
    return function(x)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x, outer, inner):
        def block(x):
            return self.act(self.fc(x.clone())).sin()

        return outer(lambda x: inner(block, inner(block, x).cos()), x)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", [direct, REENTRANT, PLAIN, SELECTIVE], ids="drps")
@pytest.mark.parametrize("inner", [direct, REENTRANT, PLAIN], ids="drp")
def test_checkpoints_count_once(observe, outer, inner):
    model, x = Nested(), torch.randn(3, 4, requires_grad=True)
    first = model.fc(x)
    second = model.fc(first.tanh().sin().cos())
    *expected, weight_grad = gradients(second.tanh().sin().sum(), first, second, model.fc.weight)
    with observe(model, "fc", ("output", "grad_output")) as seen:
        model(x, outer, inner).sum().backward()
    seen.check("fc", "output", first, second)
    seen.check("fc", "grad_output", *expected)
    assert torch.equal(model.fc.weight.grad, weight_grad)


def test_every_tensor_in_every_container(observe):
    from transformers.modeling_outputs import BaseModelOutput

    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    a, b, c = torch.randn(3, 2)
    for output, suffixes in [
        ((a, None, b, [c]), [":2", ":3.0"]),
        ({"n": 1, "x": a, "y": b, "z": {"deep": c}}, [":y", ":z.deep"]),
        (BaseModelOutput(a, attentions=(b, c)), [":attentions.0", ":attentions.1"]),
        (Pair(a, (b, c)), [":right.0", ":right.1"]),
    ]:
        model = nn.ModuleDict({"m": Apply(lambda output=output, **_: output)})
        with observe(model, "m", ("input", "output")) as seen:
            model.m(flag=True, first=c, second=a)
        for suffix, tensor in zip(["", *suffixes], (a, b, c), strict=True):
            seen.check("m" + suffix, "output", tensor)
        seen.check("m", "input", c)
        seen.check("m:second", "input", a)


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


def test_layers_that_never_fire_say_why(observe):
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(4, 2), "fc": nn.Linear(4, 4)})
    x = torch.randn(3, 4)
    with observe(model, None) as seen:
        model.fc.forward(model.attention(x, x, x)[0])
    seen.check_missing("attention.out_proj", "output", "never calls it")
    seen.check_missing("fc", "output", r"layer\.forward")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", ["script", "trace"])
def test_torchscript_is_refused(observe, convert):
    examples = [torch.ones(1, 8)] if convert == "trace" else []
    model = nn.Sequential(nn.Tanh(), getattr(torch.jit, convert)(mlp(), *examples))
    with pytest.raises(RuntimeError, match="TorchScript"):
        observe(model, None)
    assert hook_count(model[0]) == len(model._forward_pre_hooks) == 0


def test_inference_mode_first(observe):
    model, x = nn.Identity(), torch.randn(5)
    with torch.inference_mode():
        seen = observe(model, "")
        model(torch.empty(0))
        model(x * 1 if seen.kind == "capture" else x[:0])
    seen.events.clear()
    model(x)
    seen.check("", "output", x)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.jacrev])
def test_function_transforms_skip_with_one_warning(observe, transform):
    model, x = mlp(), torch.randn(3, 8)
    function = transform(lambda x: model(x).sum())
    expected = function(x)
    with observe(model, None, ALL_ATS) as seen, pytest.warns(UserWarning, match="func") as caught:
        assert torch.equal(function(x), expected)
    assert len(caught) == 1
    seen.check_missing("fc1", "output", "skipped")


@pytest.mark.parametrize("close", [False, True])
def test_freed_without_the_cycle_collector(observe, close):
    observe(mlp(), None)
    gc.collect()
    gc.disable()
    try:
        model = mlp()
        seen = observe(model, None, ALL_ATS)
        model(torch.randn(2, 8, requires_grad=True)).sum().backward()
        sink, model_alive = weakref.ref(seen.observer._attachment.sink), weakref.ref(model)
        if close:
            seen.observer.close()
        else:
            del model
            assert model_alive() is None
        del seen
        assert sink() is None
    finally:
        gc.enable()


def test_a_leaf_input_used_again_after_closing(observe):
    model, x = mlp(), torch.randn(2, 8, requires_grad=True)
    with observe(model, "fc1", "grad_input") as seen:
        model(x).sum().backward()
        expected = x.grad.clone()
        x.sum().backward()
    assert not x._backward_hooks
    seen.check("fc1", "grad_input", expected)


def test_sparse_gradients(observe):
    table, ids = torch.randn(6, 3, requires_grad=True), torch.tensor([1, 1, 4])
    model = Apply(lambda x: x * 1)
    with observe(model, "", "grad_output") as seen:
        nn.functional.embedding(ids, model(table), sparse=True).sum().backward()
    seen.check("", "grad_output", table.grad.to_dense())


def test_meta_tensors_are_skipped(observe):
    model = mlp().to("meta")
    with observe(model, "fc1") as seen:
        model(torch.ones(1, 8, device="meta"))
    seen.check_missing("fc1", "output", "meta")
