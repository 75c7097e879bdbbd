import copy
import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pyhookext as hx
from tests.inputs import HARD
from tests.reference import assert_same_bits
from tests.support import Apply, mlp

same = functools.partial(assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("last", [1, 2])
def test_any_tensor_after_any_other(backend, last):
    model, inputs = nn.Identity(), [make() for make in HARD.values()]
    with hx.capture(model, "", last=last) as acts:
        for count, x in enumerate(inputs, 1):
            model(x)
            for pair in zip(acts.recent(""), inputs[:count][-last:], strict=True):
                assert pair[0].shape == pair[1].shape
                assert_same_bits(*pair)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*(prototype|beta|deprecated)")
def test_unusual_tensors():
    model, x = nn.Identity(), torch.randn(3, 4)
    with hx.capture(model, "") as acts:
        for each in (x * 1j, (x * 1j).conj(), x.to_sparse(), x.to_sparse_csr(), nn.Parameter(x)):
            model(each)
            same(acts[""], each)
        model(torch.nested.nested_tensor([x, x[:1]]))
        same(acts[""].unbind(), (x, x[:1]))
        model(x.view(1, 3, 2, 2).to(memory_format=torch.channels_last))
        assert acts[""].is_contiguous(memory_format=torch.channels_last)


def test_reads_belong_to_the_user_and_shapes_may_change(backend):
    model, reads = nn.Identity(), []
    inputs = [torch.randn(shape) for shape in [(4, 5), (4, 9), (2, 3), (4, 30), (0, 3), (4, 5)]]
    with hx.capture(model, "", last=3) as acts:
        for x in inputs:
            model(x)
            acts[""].zero_()
            reads.append(acts[""])
    same(reads, inputs)
    same(acts.recent(""), inputs[-3:])


def test_dtype_applies_to_floats_only(backend):
    model, ids = nn.Embedding(1000, 3), torch.tensor([999, 257])
    with hx.capture(model, "", at=("output", "input"), dtype=torch.bfloat16) as acts:
        output = model(ids)
    same(acts[""], output.bfloat16())
    same(acts.at("input")[""], ids)


def test_no_allocation_in_the_steady_state():
    model, x = nn.Identity(), torch.randn(64, 64)
    with hx.capture(model, "", last=2, dtype=torch.float16):
        model(x)
        with torch.profiler.profile(profile_memory=True) as profile:
            for rows in (64, 3, 64):
                model(x[:rows])
    names = [each.name for each in profile.events()]
    assert names.count("pyhookext::store") == 3
    assert not any(each.cpu_memory_usage for each in profile.events())


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Tanh(), nn.Sigmoid()

    def forward(self, x, times=1):
        for _ in range(times):
            x = self.sometimes(x)
        return self.always(x)


def test_a_layer_that_did_not_run_has_no_value():
    model, x = Branch(), torch.randn(3)
    with hx.capture(model, None, last=3) as acts:
        model(x, 2)
        with pytest.raises(ValueError, match=r"ran 2 times. Use calls\('sometimes'\)"):
            acts["sometimes"]
        model(x, 1)
        same(acts.calls("sometimes"), [x.sigmoid()])
        model(x, 0)
    assert list(acts) == ["always"]
    with pytest.raises(KeyError, match="did not run in the latest pass"):
        acts["sometimes"]
    same(acts.recent("sometimes", call=-1), [x.sigmoid().sigmoid(), x.sigmoid(), None])


def test_a_call_without_a_gradient_keeps_its_place():
    model, x = Apply(lambda x: model.layer(x) + model.layer(x).detach()), torch.zeros(2)
    model.layer = nn.Sigmoid()
    with hx.capture(model, "layer", at="grad_output") as acts:
        model(x.requires_grad_()).sum().backward()
    same(acts.calls("layer"), [torch.ones(2), None])


@pytest.mark.parametrize("last", [1, 2])
def test_gradients_belong_to_their_own_pass(last):
    model, x = nn.Tanh(), torch.zeros(2, requires_grad=True)
    with hx.capture(model, "", at="grad_output", last=last) as acts:
        for start in (1, 4):
            sum(n * model(x).sum() for n in range(start, start + 3)).backward()
        same(acts.recent(""), [torch.full((2,), n) for n in (5.0, 6.0)[-last:]])
        model(x)
        with pytest.raises(KeyError, match="backward"):
            acts[""]


def test_a_pass_that_raises_does_not_confuse_the_next():
    model, x = mlp(), torch.randn(2, 8)
    with hx.capture(model, "fc1") as acts:
        with pytest.raises(RuntimeError):
            model(torch.ones(2, 3))
        model(x)
    same(acts["fc1"], model.fc1(x))


def test_a_model_that_calls_itself_makes_one_pass():
    model = Apply(lambda x, depth: model(model.layer(x + 1), depth - 1) if depth else x)
    model.layer = nn.Identity()
    with hx.capture(model, "layer") as acts:
        model(torch.tensor(0), 5)
        model(torch.tensor(0), 3)
    assert acts.calls("layer") == [1, 2, 3]


def test_taps_inside_and_outside_the_model():
    model, x = Apply(lambda x: acts.tap("inside", x + 1) * 2), torch.randn(3)
    acts = hx.capture(model, "")
    for _ in range(2):
        acts.tap("loss", model(x).sum())
    same(dict(acts), {"": 2 * (x + 1), "inside": x + 1, "loss": (2 * (x + 1)).sum()})
    same(acts.local("loss"), acts["loss"])


def test_max_bytes_names_the_layer_and_loses_nothing():
    model, x = mlp(), torch.randn(4, 8)
    with hx.capture(model, ["fc1", "fc2"], last=2, max_bytes=700) as acts:
        model(x)
        with pytest.raises(MemoryError, match=r"'fc1' takes 1.0 KiB .* limit of 700 B"):
            model(torch.randn(8, 8))
    same(acts.recent("fc1"), [model.fc1(x), None])
    with hx.capture(layer := nn.Identity(), ""), pytest.raises(hx.Error, match="25%"):
        layer(torch.zeros(1).expand(2**45))


@pytest.mark.parametrize(
    "options",
    [{"last": 0}, {"last": 1.5}, {"last": 2**63 - 1}, {"max_bytes": "1GB"}, {"dtype": torch.int8}],
)
def test_bad_arguments(options):
    with pytest.raises(hx.Error, match=f"Expected {next(iter(options))}"):
        hx.capture(mlp(), "fc1", **options)


def test_keep_graph_before_an_in_place_op():
    model, x = mlp(), torch.randn(2, 3, 8)
    model.act.inplace = True
    (expected,) = torch.autograd.grad(model.fc1(x).square().sum(), model.fc1.weight)
    with hx.capture(model, "fc1", keep_graph=True) as acts, hx.capture(model, "fc1") as plain:
        model(x)
    acts["fc1"].square().sum().backward()
    same(model.fc1.weight.grad, expected)
    assert not plain["fc1"].requires_grad


class ReadsItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.ReLU(inplace=True)
        self.acts = hx.capture(self, "fc", keep_graph=True)

    def forward(self, x):
        return self.act(self.fc(x)) * self.acts.local("fc")


@pytest.mark.parametrize("reentrant", [False, True])
def test_local_inside_a_checkpoint(reentrant):
    model, inputs = ReadsItself(), torch.randn(2, 3, 4, requires_grad=True)
    hidden = nn.functional.linear(inputs, model.fc.weight, model.fc.bias)
    (expected,) = torch.autograd.grad((hidden.relu() * hidden).sum(), model.fc.weight)
    sum(checkpoint(model, x, use_reentrant=reentrant).sum() for x in inputs).backward()
    assert_close(model.fc.weight.grad, expected)
    if reentrant:
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            model.acts["fc"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_gets_a_capture_of_its_own(duplicate):
    model, x = ReadsItself(), torch.randn(3, 4)
    model(x)
    twin = duplicate(model)
    assert not twin.acts
    twin(-x)
    twin.acts.close()
    model(x)
    same(twin.acts["fc"], nn.functional.linear(-x, *model.fc.parameters()))
    same(model.acts["fc"], nn.functional.linear(x, *model.fc.parameters()))


def test_threads_never_get_each_others_activation():
    everyone = threading.Barrier(4, timeout=60)

    def forward(x):
        model.layer(x)
        everyone.wait()
        return acts.local("layer")

    model = Apply(forward)
    model.layer = nn.Identity()
    acts, inputs = hx.capture(model, "layer"), list(torch.randn(400, 5))
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(model, inputs)), inputs)


def test_the_buffers_of_ended_threads_are_freed():
    model, x = nn.Identity(), torch.randn(100)
    with hx.capture(model, "", max_bytes=2 * x.nbytes) as acts:
        for n in range(10):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(model, x + n).result()
            same(acts[""], x + n)


@pytest.mark.slow
@pytest.mark.parametrize("keep_graph", [False, True])
def test_under_compile(keep_graph):
    torch.compiler.reset()
    model, x = mlp(), torch.randn(2, 8)
    compiled = torch.compile(model, fullgraph=not keep_graph, backend="aot_eager")
    with hx.capture(compiled, "act", at=("output", "grad_output"), keep_graph=keep_graph) as acts:
        for batch in (-x, x):
            compiled(batch).sum().backward()
    same(acts["act"], model[:2](x))
    assert acts["act"].requires_grad == keep_graph
    assert_close(acts.at("grad_output")["act"], model.fc2.weight.sum(0).expand(2, 16))


@pytest.mark.slow
def test_local_under_compile():
    model, x = ReadsItself(), torch.randn(3, 4)
    same(torch.compile(model, backend="aot_eager")(x), model(x))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="pyhookext cannot compile keep_graph"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(x)
