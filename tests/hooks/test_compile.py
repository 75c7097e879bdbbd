"""Under torch.compile, every observer must see what it sees in eager mode."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import pyhookext as hx
from tests.support import ALL_ATS, mlp, python

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Block(nn.Module):
    """Has a layer that passes its input on, a view changed in place, and a layer called twice."""

    def __init__(self):
        super().__init__()
        self.skip, self.fc, self.relu = nn.Identity(), nn.Linear(8, 8), nn.ReLU(inplace=True)
        self.tanh = nn.Tanh()

    def forward(self, x):
        return self.skip(x) + self.tanh(self.tanh(self.relu(self.fc(x))))


class Stack(nn.Module):
    def __init__(self, depth=2, reentrant=None):
        super().__init__()
        self.blocks, self.reentrant = nn.ModuleList(Block() for _ in range(depth)), reentrant

    def forward(self, x):
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x) + x
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def events_of(model, run, layers=(nn.Module,)):
    """From two forward passes and one backward pass."""
    events = {}

    def keep(event):
        events.setdefault((event.name, event.at, event.call), []).append(event.tensor)

    torch.manual_seed(1)
    dtype = next(model.parameters()).dtype
    inputs = [torch.randn(2, 3, 8, requires_grad=True).to(dtype) * 1 for _ in range(2)]
    with hx.hook(model, layers, keep, at=ALL_ATS):
        sum(run(x).square().sum() for x in inputs).backward()
    return events


def compile_blocks(model, backend):
    for block in model.blocks:
        block.compile(fullgraph=True, backend=backend)
    return model


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_whole_model(backend):
    model = Stack()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    torch.testing.assert_close(events_of(compiled, compiled), events_of(model, model))


@pytest.mark.parametrize(
    ("reentrant", "backend"), [(None, "inductor"), (False, "aot_eager"), (True, "aot_eager")]
)
def test_ten_blocks_share_one_graph(reentrant, backend):
    model, counter = Stack(10, reentrant).double(), CompileCounterWithBackend(backend)
    expected = events_of(model, model)
    torch.testing.assert_close(events_of(compile_blocks(model, counter), model), expected)
    # A reentrant checkpoint also runs without gradients, and then on a leaf.
    assert counter.frame_count <= (2 if reentrant else 1)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_checkpoints_inside_the_graph(backend):
    model = Stack(reentrant=False)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    torch.testing.assert_close(events_of(model, compiled), events_of(model, model))


def test_hooks_come_and_go_after_compiling():
    model, x = Stack(3), torch.randn(2, 3, 8)
    compile_blocks(model, "aot_eager")(x)
    seen = []
    with hx.hook(model, "blocks.1.fc", lambda event: seen.append(event.name)):
        model(x)
    model(x)
    assert seen == ["blocks.1.fc"]


def test_a_new_observer_of_the_same_layers_recompiles_nothing():
    model, counter = Stack(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for x in torch.randn(4, 2, 8):
        with hx.capture(compiled, "blocks.0.skip") as acts:
            compiled(x)
        assert torch.equal(acts["blocks.0.skip"], x)
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiler_is_loaded_first", [False, True])
def test_a_hooked_model_after_an_identical_bare_one(compiler_is_loaded_first):
    steps = ["mon = hx.watch(hooked)", "torch.compile(bare, backend='eager')(x)"]
    program = f"""
import sys, torch, pyhookext as hx
bare, hooked = (torch.nn.Sequential(torch.nn.Tanh()) for _ in range(2))
x = torch.ones(3)
{steps[compiler_is_loaded_first]}
assert ("torch._dynamo" in sys.modules) == {compiler_is_loaded_first}
{steps[not compiler_is_loaded_first]}
torch.compile(hooked, backend='eager', fullgraph=True)(x)
print(mon["0"].count)
"""
    assert python("-c", program).stdout == "3\n"


def test_attaching_inside_a_compiled_function():
    @torch.compile(backend="eager")
    def feature(x):
        with hx.capture(model, "act") as acts:
            model(x)
        return acts["act"]

    model = mlp()
    for x in torch.randn(2, 3, 8):
        assert torch.equal(feature(x), model[:2](x))


def test_tap_and_changing_shapes():
    model = mlp()
    mon = hx.watch(model, "fc1")

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def loss(x):
        return mon.tap("doubled", 2 * model(x)).sum()

    for batch in (3, 5):
        loss(torch.randn(batch, 2, 8)).backward()
    assert mon["fc1"].count == mon.at("grad_output")["fc1"].count == 16 * 16
    assert mon.at("grad_output")["doubled"].l1 == mon["doubled"].count == 16 * 4


def test_a_backend_that_returns_the_same_tensor_in_every_pass():
    """CUDA graphs do, so the tensor still has the history of the pass before."""
    from functorch.compile import make_boxed_func, nop
    from torch._dynamo.backends.common import aot_autograd

    reused = torch.empty(3)

    def refill(x):
        reused.data.copy_(x.tanh())
        return reused

    def reusing(graph, _):
        (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)
        node.target = refill
        graph.recompile()
        return make_boxed_func(graph)

    model = nn.Sequential(nn.Tanh())
    backend = aot_autograd(fw_compiler=reusing, bw_compiler=nop)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    with hx.watch(model) as mon:
        for _ in range(4):
            output = compiled(torch.randn(3, requires_grad=True))
            assert output is reused
            output.sum().backward()
    assert mon.at("grad_output")["0"].count == 12
