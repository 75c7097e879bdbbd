"""The quick part of `python -m benchmarks ports`, with one seed."""

import pytest

import pyhookext as hx
from benchmarks.ports.scoring import FAMILIES
from tests.comparison.families import named

pytestmark = pytest.mark.filterwarnings("ignore:torch.(ao.)?quantiz")
SOUND = [(x.name, precision) for x in FAMILIES for precision in x.precisions]
# Each bug in one of the two precisions.
BUGGED = [
    (family.name, bug, ("bfloat16", "float32")[(place + turn) % 2])
    for turn, family in enumerate(FAMILIES)
    for place, bug in enumerate(family.bugs)
]


@pytest.mark.parametrize(("name", "precision"), SOUND)
def test_a_sound_port_is_the_same(name, precision):
    result = named(name).compare(None, precision, seed=0)
    result.assert_same()
    assert result.paired > 0.5


def test_a_token_that_rounding_sends_to_another_expert_hides_no_bug():
    assert named("mixtral").compare("top_k", "bfloat16", seed=1).culprit.endswith("1.mlp.gate")


@pytest.mark.parametrize(("name", "bug", "precision"), BUGGED)
def test_a_bug_is_blamed_on_its_module_alone(name, bug, precision):
    assert named(name).compare(bug, precision, seed=0).culprits == named(name).culprits(bug)


@pytest.mark.needs_cuda
@pytest.mark.parametrize("name", ["gpt2 split", "resnet in place", "bert", "lstm"])
def test_a_sound_port_on_a_gpu_with_its_default_tf32(name):
    reference, candidate, x = named(name).models()
    hx.compare(reference, candidate.cuda(), x).assert_same()
    hx.compare(candidate, reference, x).assert_same()
