"""What cannot be compared gets an error or a stated weaker check, and never a false "same"."""

import threading

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.comparison.making import Net, transpose, twins, words
from tests.support import Apply, hook_count


def test_a_random_reference_is_refused_with_the_layers_that_make_it_so():
    reference, candidate, x = twins()
    with pytest.raises(ValueError, match=r"reference\.eval\(\).*'blocks\.0\.drop'"):
        hx.compare(reference.train(), candidate.train(), x)
    noisy = Apply(lambda x: x + torch.randn_like(x))
    with pytest.raises(ValueError, match="The reference is random"):
        hx.compare(noisy, noisy, x)


def test_outputs_that_cannot_be_paired_are_refused_with_their_shapes():
    reference, candidate, x = twins()
    pooled = nn.Sequential(candidate, Apply(lambda x: x.sum((0, 1))[:7]))
    with pytest.raises(ValueError, match=r"could not be paired.*\(4, 6, 10\).*\(7,\)"):
        hx.compare(reference, pooled, x)
    with pytest.raises(ValueError, match="could not be paired"):
        hx.compare(Apply(lambda _: None), Apply(lambda _: "text"), x)


def test_a_reference_that_returns_only_nan_is_refused():
    broken = Apply(lambda x: x * torch.nan)
    with pytest.raises(ValueError, match="only NaN"):
        hx.compare(broken, broken, torch.randn(8, 8))


def test_a_model_that_cannot_be_copied_is_compared():
    reference, candidate, x = twins()
    reference.lock, candidate.lock = threading.Lock(), threading.Lock()
    assert hx.compare(reference, candidate, x).same
    transpose(candidate.blocks[1].up)
    assert hx.compare(reference, candidate, x).culprits == ["blocks.1.up"]


def test_without_float64_the_check_is_weaker_and_says_so():
    def only_float32(_, args):
        if args[0].dtype != torch.float32:
            raise TypeError("float32 only")

    reference, candidate, x = twins()
    reference.blocks[1].register_forward_pre_hook(only_float32)
    result = hx.compare(reference, candidate, x)
    assert result.same
    assert "A weaker check: the reference does not run in float64 (TypeError" in words(result)
    candidate.blocks[2].act.approximate = "tanh"
    assert hx.compare(reference, candidate, x).culprits == ["blocks.2.act"]


def test_a_models_own_error_passes_through_and_leaves_no_hook():
    reference, candidate, _ = twins()
    with pytest.raises(RuntimeError, match="normalized_shape"):
        hx.compare(reference, candidate, torch.randn(4, 5))
    assert hook_count(reference) == hook_count(candidate) == 0


def test_weights_without_values_are_refused():
    reference, _, x = twins()
    with torch.device("meta"):
        candidate = Net()
    with pytest.raises(ValueError, match=r"candidate's 'blocks\.0\.norm\.weight' has no values"):
        hx.compare(reference, candidate, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1e-5}, "It is no tolerance"),
        ({"threshold": "8"}, "threshold to be a number"),
        ({"pairs": [("a", "b")]}, "pairs to map"),
        ({"pairs": {"haed": "head"}}, "'haed'.*'head'"),
        ({"pairs": {"blocks.0": "blocks.0", "blocks.1": "blocks.0"}}, "in another pair"),
        ({"precision": "bf16"}, "precision to be a float dtype"),
        ({"max_bytes": -1}, "max_bytes"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(hx.Error, match=message):
        hx.compare(*twins(), **options)


def test_what_is_no_module_is_refused():
    reference, _, x = twins()
    with pytest.raises(TypeError, match=r"nn\.Module"):
        hx.compare(reference, reference.state_dict(), x)
