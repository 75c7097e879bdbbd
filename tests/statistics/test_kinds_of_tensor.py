"""Inputs on which plain PyTorch's own figures are wrong, or fail."""

import math

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.reference import assert_stats


@pytest.mark.parametrize(
    ("dtype", "n"), [(torch.bfloat16, 100_000), (torch.float16, 100_000), (None, 2**24 + 1000)]
)
def test_counts_do_not_saturate(backend, dtype, n):
    assert hx.stats(torch.ones(n, dtype=dtype)).histogram.counts.max() == n


@pytest.mark.parametrize(
    ("x", "l2"),
    [
        (torch.tensor([1e20, 1]), 1e20),
        (torch.tensor([1e-30, 1e-30]), math.sqrt(2) * 1e-30),
        (torch.full((5000,), 1000, dtype=torch.float16), 70_710.68),
    ],
)
def test_norms_neither_overflow_nor_underflow(backend, x, l2):
    assert hx.stats(x).l2 == pytest.approx(l2, rel=1e-6, abs=0)


def test_autocast_changes_nothing(backend):
    x = torch.randn(5000)
    with torch.autocast("cpu", torch.bfloat16):
        assert_stats(hx.stats(x), x)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_counts_as_dense(backend):
    table = nn.Embedding(10, 4, sparse=True)
    table(torch.tensor([1, 1, 2, 1])).square().sum().backward()
    gradient = table.weight.grad
    assert not gradient.is_coalesced()
    assert_stats(hx.stats(gradient), gradient.to_dense())
    assert_stats(hx.stats(gradient.to_dense().to_sparse_csr()), gradient.to_dense())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_of_a_padded_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.tensor([[False] * 5, [False] * 2 + [True] * 3])
    with hx.watch(encoder, "layers.1", at="output") as mon, torch.no_grad():
        output = encoder(x, src_key_padding_mask=padding)
    assert_stats(mon["layers.1"], output[~padding])


def test_jagged_tensor():
    rows = [torch.randn(3, 4), torch.randn(5, 4)]
    assert_stats(hx.stats(torch.nested.nested_tensor(rows, layout=torch.jagged)), *rows)


def test_parameter_and_lazily_negated_view(backend):
    weight = nn.Parameter(torch.randn(100))
    assert_stats(hx.stats(weight), weight)
    negated = torch.randn(100, dtype=torch.complex64).conj().imag
    assert_stats(hx.stats(negated), negated.resolve_neg())


def test_meta_model_is_skipped():
    model = nn.Linear(3, 3, device="meta")
    with hx.watch(model) as mon:
        model(torch.empty(2, 3, device="meta"))
    with pytest.raises(KeyError, match="meta"):
        mon[""]


def test_default_device_does_not_reach_the_results():
    x = torch.randn(1000)
    with torch.device("meta"):
        stats = hx.stats(x)
        found = stats.mean, stats.quantile(1), stats.overflow(torch.float16)
    assert found == (pytest.approx(x.mean().item(), abs=1e-6), x.max().item(), 0)
