import os
import re
import warnings

import pytest
import torch
from hypothesis import HealthCheck, settings

from pyhookext.errors import Notice
from pyhookext.kernels import backends
from tests.support import forget_backend

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # Two threads still exercise the parallel paths, without crowding out the other workers.
    torch.set_num_threads(2)


_MISSING_MODULE = re.compile(r"No module named '(\w+)'")
_NOT_OPTIONAL = ("numpy", "rich", "safetensors")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A file that needs an optional library must not keep the GPU tests from running."""
    report = yield
    missing = report.failed and _MISSING_MODULE.search(str(report.longrepr))
    optional = missing and missing[1] not in _NOT_OPTIONAL
    if optional and os.environ.get("PYHOOKEXT_REQUIRE_TOOLS") != "1":
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 0, f"{missing[1]} is not installed")
    return report


def pytest_runtest_setup(item):
    if not item.get_closest_marker("needs_cuda"):
        return
    if os.environ.get("PYHOOKEXT_REQUIRE_CUDA") == "1":
        for index in range(torch.cuda.device_count() or 1):
            choice = backends.choose(torch.device("cuda", index))
            if choice.backend != "cuda":
                pytest.fail(f"no CUDA kernels on cuda:{index}: {choice.reason}", pytrace=False)
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=backends.cpu_backends())
def backend(request, monkeypatch):
    """Runs the test once for each CPU backend that this machine has."""
    monkeypatch.setenv(backends.FORCING_VARIABLE, request.param)
    forget_backend()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Notice)
        backends.is_native(torch.device("cpu"))
    yield request.param
    monkeypatch.undo()
    forget_backend()
    backends.choose(torch.device("cpu"))
