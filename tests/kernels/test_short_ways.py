"""The calls that skip the dispatcher and Python's checks must decline what they cannot read."""

import pickle

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.reference import assert_stats

X = torch.randn(10, 10)


def test_a_hook_that_has_seen_plain_tensors_takes_the_others_too(backend):
    layer, negated = nn.Identity(), torch.complex(X, X + 1).conj().imag
    mon = hx.watch(layer, at="output")
    others = [negated, X.to_sparse(), X.to(torch.float8_e5m2), nn.Parameter(X), X.long(), X[:0]]
    for x in others:
        layer(X), layer(X), layer(x)
    dense = [x.detach().to_dense().resolve_neg().double() for x in others]
    assert_stats(mon[""], *dense, *[X] * 2 * len(others))


def test_such_a_hook_refuses_freed_memory_and_shows_in_a_profile():
    layer, freed = nn.Sequential(nn.Identity()), X.clone()
    mon = hx.watch(layer, at="output")
    layer(X), layer(X)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        layer[0](freed)
    with torch.profiler.profile() as profile:
        layer[0](X)
    assert [each.name for each in profile.events()].count("pyhookext::accumulate") == 1
    assert_stats(mon["0"], X, X, X)


def test_a_gradient_that_turns_sparse_is_counted_once(backend):
    model = nn.ParameterList([X, X])
    mon = hx.watch(model, at="param_grad")
    for gradient in (X, X, X.to_sparse(), X, X):
        model[0].grad, model[1].grad = X, gradient
        mon.step()
    for name in "01":
        assert_stats(mon[name], *[X] * 5)


@pytest.mark.parametrize("histogram", [True, False])
def test_stats_of_which_only_a_figure_was_read_can_be_pickled_and_added(histogram):
    with torch.inference_mode():
        stats = hx.stats(X, histogram=histogram)
    assert stats.max == X.max()
    assert_stats(pickle.loads(pickle.dumps(stats)) + stats, X, X)
