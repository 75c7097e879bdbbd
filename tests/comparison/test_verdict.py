"""What the verdict names, and what it says of the cause."""

import copy

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.comparison.making import Net, transpose, twins, words
from tests.support import Apply


def test_the_error_is_that_of_one_step_in_float64():
    reference, candidate, x = twins()
    candidate.blocks[1].up.weight.data += 0.01 * torch.randn(32, 32)
    (fault,) = hx.compare(reference, candidate, x).faults

    with torch.no_grad():
        before = candidate.blocks[1].norm(candidate.blocks[0](x))
        truth = copy.deepcopy(reference.blocks[1].up).double()(before.double())
        gap = candidate.blocks[1].up(before) - truth
    assert fault.module == "blocks.1.up"
    assert fault.last_good == "blocks.1.norm"
    assert fault.row.error == pytest.approx(float(gap.norm() / truth.norm()), rel=1e-4)
    assert fault.row.max_difference == pytest.approx(float(gap.abs().max()), rel=1e-4)
    assert gap.abs()[fault.row.max_index] == gap.abs().max()


def test_independent_faults_are_all_named_and_what_follows_them_is_not():
    reference, candidate, x = twins(6)
    transpose(candidate.blocks[0].down)
    candidate.blocks[2].norm.eps = 1e-3
    candidate.blocks[5].up.bias = None
    result = hx.compare(reference, candidate, x)
    assert result.culprits == ["blocks.0.down", "blocks.2.norm", "blocks.5.up"]
    assert result.culprit == "blocks.0.down"
    assert not result.same
    assert [each.candidate for each in result.rows if each.wrong] == result.culprits


@pytest.mark.parametrize(
    ("name", "plant", "cause"),
    [
        ("up", transpose, "Its weight is transposed."),
        ("up", lambda x: setattr(x, "bias", None), "It has no bias"),
        ("up", nn.Linear.reset_parameters, "as if it was never loaded"),
        ("up", lambda x: x.weight.data[3].fill_(torch.nan), "holds NaN"),
        ("up", lambda x: x.bfloat16().float(), "rounded to the dtype bfloat16"),
        (
            "norm",
            lambda x: setattr(x, "eps", 1e-6),
            "Its eps is 1e-06, and the reference's is 1e-05",
        ),
        ("act", lambda x: setattr(x, "approximate", "tanh"), "Its approximate is 'tanh'"),
        ("drop", nn.Module.train, "It is in train mode"),
        ("act", lambda x: x.register_forward_hook(lambda *x: 2 * x[2]), "It gives 2 times"),
    ],
)
def test_the_cause_is_said(name, plant, cause):
    reference, candidate, x = twins()
    plant(candidate.blocks[1].get_submodule(name))
    result = hx.compare(reference, candidate, x)
    assert result.culprits == [f"blocks.1.{name}"]
    assert cause in words(result)


def test_a_weight_from_another_layer_is_traced_to_it():
    reference, candidate, x = twins()
    candidate.blocks[1].up.weight.data.copy_(reference.blocks[2].up.weight)
    assert "Its weight is the reference's 'blocks.2.up.weight'" in words(
        hx.compare(reference, candidate, x)
    )


def test_one_block_in_16_bits_is_a_fault_unless_it_is_meant():
    reference, candidate, x = twins()
    block = candidate.blocks[1]
    block.forward = torch.autocast("cpu", torch.bfloat16)(block.forward)
    result = hx.compare(reference, candidate, x)
    assert {each.rpartition(".")[0] or each for each in result.culprits} <= {"blocks", "blocks.1"}
    assert "precision=torch.bfloat16" in words(result)
    hx.compare(reference, candidate, x, precision=torch.bfloat16).assert_same()


def test_what_16_bits_hide_is_announced_and_found_by_promoting():
    reference, candidate, x = twins()
    candidate.bfloat16().blocks[1].act.approximate = "tanh"
    plain = hx.compare(reference, candidate, x)
    assert plain.same
    assert "promote=True" in words(plain)
    assert hx.compare(reference, candidate, x, promote=True).culprits == ["blocks.1.act"]
    candidate.blocks[1].act.approximate = "none"
    hx.compare(reference, candidate, x, promote=True).assert_same()


def test_a_parametrised_weight_is_promoted_like_any_other():
    reference, candidate, x = twins()
    for model in (reference, candidate):
        nn.utils.parametrizations.weight_norm(model.blocks[1].up)
    hx.compare(reference, candidate.bfloat16(), x, promote=True).assert_same()


def test_a_scale_that_a_later_layer_undoes_is_no_fault():
    reference = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    candidate = copy.deepcopy(reference)
    for tensor, factor in ((candidate[0].weight, 3), (candidate[0].bias, 3)):
        tensor.data *= factor
    candidate[2].weight.data /= 3
    result = hx.compare(reference, candidate, torch.randn(8, 32))
    assert result.same
    assert "undone by a later layer" in words(result)


def test_a_fault_in_the_models_own_code_is_blamed_on_the_model():
    class Scaled(Net):
        def forward(self, x):
            return super().forward(x) / 2

    reference, _, x = twins()
    candidate = Scaled().eval()
    candidate.load_state_dict(reference.state_dict())
    result = hx.compare(reference, candidate, x)
    assert result.culprits == [""]
    assert not result
    assert "its own forward()" in words(result)


def test_swapped_results_are_a_fault():
    reference, candidate = Apply(lambda x: (x.sin(), x.cos())), Apply(lambda x: (x.cos(), x.sin()))
    assert not hx.compare(reference, candidate, torch.randn(8, 32)).same


def test_the_threshold_counts_roundings():
    reference, candidate, x = twins()
    candidate.head.weight.data *= 1 + 1e-5
    (fault,) = hx.compare(reference, candidate, x).faults
    assert hx.compare(reference, candidate, x, threshold=1.1 * fault.row.ratio).same
    assert not hx.compare(reference, candidate, x, threshold=0.9 * fault.row.ratio).same


def test_inputs_as_a_tuple_a_dict_and_for_another_signature():
    reference = Apply(lambda a, b: a @ b)
    a, b = torch.randn(8, 16), torch.randn(16, 12)
    assert hx.compare(reference, reference, (a, b)).same
    assert hx.compare(reference, reference, {"b": b, "a": a}).same
    other = Apply(lambda b, a: a @ b)
    assert hx.compare(reference, other, (a, b), candidate_inputs=(b, a)).same
    assert not hx.compare(reference, other, (a, b), candidate_inputs=(b, -a)).same


def test_given_pairs_are_compared_though_a_later_layer_undoes_their_difference():
    reference = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32))
    candidate = copy.deepcopy(reference)
    candidate[0].weight.data *= -1
    candidate[1].weight.data *= -1
    x = torch.randn(8, 32)
    assert hx.compare(reference, candidate, x).same
    assert hx.compare(reference, candidate, x, pairs={"0": "0"}).culprit == "0"


def test_activations_past_max_bytes_give_the_same_rows_and_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    reference, candidate, x = twins()
    transpose(candidate.blocks[1].up)
    spilled = hx.compare(reference, candidate, x, max_bytes=4096)
    assert spilled.rows == hx.compare(reference, candidate, x).rows
    assert "exceeded max_bytes" in words(spilled)
    assert not list(tmp_path.glob("pyhookext*"))
