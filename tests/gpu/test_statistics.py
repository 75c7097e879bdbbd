"""The kernels on real tensors of a device, against float64."""

import math
import re
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyhookext as hx
from pyhookext import doctor
from tests.cuda_inputs import COPIES, OBSERVATIONS
from tests.gpu.cases import check_copy, check_difference, check_statistics
from tests.inputs import CHANNELS, FLOATS, HARD, some, tensors
from tests.pairs import PAIRS
from tests.reference import assert_stats
from tests.support import ROOT, need_tool, run

BINS = hx.Bins(37, -1.5, 2.25)


@pytest.mark.needs_cuda
def test_the_kernels_are_in_use():
    lines, in_order = doctor.diagnose()
    assert in_order
    assert dict(lines)["cuda:0"].startswith("cuda (the kernels passed their self-check)")


@pytest.mark.parametrize("case", HARD)
def test_hard_input(hardware, case):
    x = HARD[case]()
    for histogram in (True, False, BINS):
        check_statistics(hardware.device, x, histogram=histogram)
    check_copy(hardware.device, x, x.dtype, slots=2)


@pytest.mark.parametrize("case", [*CHANNELS, *OBSERVATIONS])
def test_every_path(hardware, case):
    check_statistics(hardware.device, *(CHANNELS | OBSERVATIONS)[case]())


@pytest.mark.parametrize("case", COPIES)
def test_casts(hardware, case):
    for source in FLOATS:
        for target in FLOATS:
            for slots in (1, 3):
                check_copy(hardware.device, COPIES[case](source), target, slots)


def test_differences(hardware):
    for make in PAIRS.values():
        check_difference(hardware.device, *make())
    a = torch.randn(2**22 if hardware.device.type == "cuda" else 2**16)
    check_difference(hardware.device, a, a.bfloat16())


def test_any_layout(hardware):
    @given(x=tensors(), data=st.data())
    def check(x, data):
        dim = data.draw(st.none() | st.integers(0, x.dim() - 1))
        mask = some(*x.shape[: data.draw(st.integers(0, x.dim()))])
        check_statistics(hardware.device, x, dim, mask)

    check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_full_grid_is_right_and_repeats(hardware, dtype):
    rows = 2**15 if hardware.device.type == "cuda" else 2**7
    x = (torch.randn(rows, 768, device=hardware.device) + 0.5).relu().to(dtype)
    assert_stats(hx.stats(x), x)
    for dim in (None, 0, 1):
        runs = [hx.stats(x, channel_dim=dim) for _ in range(5)]
        assert len({(each.mean, each.std, each.l1) for each in runs}) == 1
        if dim is not None:
            assert all(each.channels.std.equal(runs[0].channels.std) for each in runs)
            exact = x.double().std(1 - dim).cpu()
            torch.testing.assert_close(runs[0].channels.std, exact, rtol=1e-5, atol=0)


@pytest.mark.needs_cuda
@pytest.mark.parametrize("overlapping", [False, True])
def test_more_than_two_to_the_32_elements(overlapping):
    rows, width = 2**16 + 1, 2**16
    size = rows + width - 1 if overlapping else rows * width
    if torch.cuda.mem_get_info()[0] < 3 * size:
        pytest.skip("needs 13 GB of free GPU memory")
    memory = torch.ones(size, dtype=torch.bfloat16, device="cuda")
    memory[0], memory[-1] = math.nan, -3
    stats = hx.stats(memory.as_strided((rows, width), (1 if overlapping else width, 1)))
    assert (stats.count, stats.nan, stats.min) == (rows * width, 1, -3)
    assert stats.histogram.counts.max() == rows * width - 2 > 2**32


@pytest.mark.needs_cuda
def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check_statistics(torch.device("cuda", 1), torch.randn(100_000))
    check_copy(torch.device("cuda", 1), torch.randn(100_000), torch.float16, slots=2)
    assert torch.cuda.current_device() == 0


def small_cases(device, *checker):
    # Without the cache each tensor is an allocation of its own, whose bounds the checker knows.
    variables = {"PYTHONPATH": str(ROOT), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return run(*checker, sys.executable, "-m", "tests.gpu.cases", device, **variables).stdout


@pytest.mark.slow
def test_the_small_cases_run_by_themselves():
    assert small_cases("cpu") == ""


@pytest.mark.slow
@pytest.mark.needs_cuda
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_under_compute_sanitizer(tool):
    need_tool("compute-sanitizer")
    options = ("--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no")
    not_torch = ("--kernel-name-exclude", "kns=2at6native")
    assert re.search(
        r"\b0 errors", small_cases("cuda:0", "compute-sanitizer", *options, *not_torch)
    )
