import functools

import pytest

from tests.observers import ENTRY_POINTS, Seen


@pytest.fixture(params=ENTRY_POINTS)
def observe(request):
    return functools.partial(Seen, request.param)
