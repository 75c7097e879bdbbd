import pytest

from tests.support import python


@pytest.mark.slow
def test_a_missing_private_name_costs_only_its_own_feature():
    python("-m", "tests.torch_internals.without_a_name")
