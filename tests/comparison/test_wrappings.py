"""A model against itself compiled, quantised, in parallel, or on another device."""

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.comparison.making import transpose, twins, words
from tests.replicas import HARDWARE, Machine


def check(wrap, **options):
    """The wrapped twin is the same, and a fault in it goes by its plain name."""
    reference, candidate, x = twins()
    hx.compare(reference, wrap(candidate), x, **options).assert_same()
    reference, candidate, x = twins()
    transpose(candidate.blocks[1].up)
    assert hx.compare(reference, wrap(candidate), x, **options).culprits == ["blocks.1.up"]


def test_compiled():
    torch.compiler.reset()
    check(lambda model: torch.compile(model, backend="aot_eager"), backward=True)


def test_a_compiler_that_changes_the_result_is_caught():
    def faulty(graph, _):
        return lambda *inputs: [1.01 * each for each in graph(*inputs)]

    torch.compiler.reset()
    reference, candidate, x = twins()
    result = hx.compare(reference, torch.compile(candidate, backend=faulty), x)
    assert not result.same
    assert "Run eagerly its layers are right, but compiled" in words(result)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantised():
    check(lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}))


@pytest.mark.parametrize("kind", HARDWARE)
def test_data_parallel(kind, monkeypatch):
    machine = Machine(kind, monkeypatch)
    check(lambda model: machine.wrap(model, [0, 1]))


@pytest.mark.needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_on_another_device(dtype):
    check(lambda model: model.to("cuda", dtype), backward=True)
