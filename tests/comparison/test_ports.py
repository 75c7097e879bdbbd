"""The quick part of `python -m benchmarks ports`, with one seed."""

import pytest

from benchmarks.ports.scoring import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore:torch.(ao.)?quantiz")
BY_NAME = {each.name: each for each in FAMILIES}
SOUND = [(x.name, precision) for x in FAMILIES for precision in x.precisions]
# Each bug in one of the two precisions.
BUGGED = [
    (family.name, bug, ("bfloat16", "float32")[(place + turn) % 2])
    for turn, family in enumerate(FAMILIES)
    for place, bug in enumerate(family.bugs)
]


@pytest.mark.parametrize(("name", "precision"), SOUND)
def test_a_sound_port_is_the_same(name, precision):
    result = BY_NAME[name].compare(None, precision, seed=0)
    result.assert_same()
    assert result.paired > 0.5


def test_a_token_that_rounding_sends_to_another_expert_hides_no_bug():
    assert BY_NAME["mixtral"].compare("top_k", "bfloat16", seed=1).culprit.endswith("1.mlp.gate")


@pytest.mark.parametrize(("name", "bug", "precision"), BUGGED)
def test_a_bug_is_blamed_on_its_module_alone(name, bug, precision):
    assert BY_NAME[name].compare(bug, precision, seed=0).culprits == BY_NAME[name].culprits(bug)
