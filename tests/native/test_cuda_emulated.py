"""The CUDA kernels' own source, launch geometry included, on the CPU."""

import re
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cuda_inputs import COPIES, OBSERVATIONS, STEP
from tests.inputs import FLOATS, some, tensors
from tests.native import harness
from tests.support import ROOT, need_tool, run

pytestmark = pytest.mark.slow
KERNELS = ("csrc/cuda/accumulate.cu", "csrc/cuda/difference.cu", "csrc/cuda/store.cu")
FLAGS = """
    -std=c++17 -O1 -g1 -Wall -Wextra -Werror -Wno-unknown-pragmas -pthread -ffp-contract=off
    -fno-strict-aliasing -Itests/native/emulated -Icsrc
""".split()  # noqa: SIM905


def build(folder, *sanitizer):
    need_tool("g++")
    emulator, program = folder / "emulator.o", folder / "kernels"
    run("g++", *FLAGS, "-c", "tests/native/emulated/emulator.cpp", "-o", emulator)
    sources = ("-xc++", *KERNELS, "tests/native/cuda_main.cpp")
    run("g++", *FLAGS, *sanitizer, emulator, *sources, "-o", program)
    return program


@pytest.fixture(scope="module")
def asan(tmp_path_factory):
    checks = "-fsanitize=address,undefined,float-cast-overflow"
    return build(tmp_path_factory.mktemp("asan"), checks, "-fno-sanitize-recover=all")


@pytest.fixture(scope="module")
def tsan(tmp_path_factory):
    program = build(tmp_path_factory.mktemp("tsan"), "-fsanitize=thread")
    # Older TSan runtimes do not start under the address randomisation of newer Linux.
    fixed = ["setarch", "-R"]
    allowed = subprocess.run([*fixed, "true"], capture_output=True, check=False).returncode == 0
    return ["env", "TSAN_OPTIONS=halt_on_error=1 atexit_sleep_ms=0", *fixed * allowed, program]


def test_hard_inputs(asan):
    harness.check_hard_inputs([asan, "2", "forwards"])


@pytest.mark.parametrize("multiprocessors", ["1", "132"])
def test_every_path(asan, multiprocessors):
    command = [asan, multiprocessors, "backwards"]
    harness.check_statistics(command, [make() for make in OBSERVATIONS.values()])
    copies = [(make(a), b) for make in COPIES.values() for a in FLOATS for b in FLOATS]
    for slots in (1, 2):
        harness.check_copies(command, copies, slots)


def test_more_blocks_than_the_workspace_holds(asan):
    rows = torch.randn(4_000, dtype=torch.float64).as_strided((1_100, 2_048), (1, 1))
    harness.check_statistics([asan, "1000", "forwards"], [(rows, None, None, False)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8])
def test_loss_scale_in_other_dtypes(asan, dtype):
    x = (9 * torch.randn(300, 8)).to(dtype)
    harness.check_steps([asan, "2", "forwards"], x, 1)


def test_any_layout(asan):
    cases = []

    @settings(max_examples=100)
    @given(x=tensors(), data=st.data())
    def collect(x, data):
        dim = data.draw(st.none() | st.integers(0, x.dim() - 1))
        rank = data.draw(st.none() | st.integers(0, x.dim()))
        mask = None if rank is None else some(*x.shape[:rank])
        if x.numel():
            cases.append((x, dim, mask, data.draw(st.sampled_from([True, harness.BINS]))))

    collect()
    harness.check_statistics([asan, "2", "forwards"], cases)
    harness.check_copies([asan, "2", "forwards"], [(x, x.dtype) for x, *_ in cases])
    pairs = [(x, x.flip(0).contiguous().half()) for x, *_ in cases[:20]]
    harness.check_differences([asan, "5", "backwards"], pairs)


def test_the_order_of_blocks_changes_no_bit(asan):
    x = 5 + torch.randn(9_000, 40)
    observations = (harness.encode_observation(x, dim, None, True) for dim in (None, 1))
    request = b"".join(harness.integers(0) + each for each in observations)
    first, second = (
        torch.cat([x for x in harness.exchange([asan, "5", order], request) if x is not None])
        for order in ("forwards", "backwards")
    )
    assert torch.equal(first, second)


SMALL_CASES = {
    "whole": lambda command: harness.check_statistics(
        command, [(torch.randn(5 * STEP).relu(), None, None, True)]
    ),
    "coarse bins": lambda command: harness.check_statistics(
        command, [(1e-30 * torch.randn(900), None, None, True)]
    ),
    "equal-width bins": lambda command: harness.check_statistics(
        command, [(torch.randn(900).relu(), None, None, harness.BINS)]
    ),
    "channels": lambda command: harness.check_statistics(
        command, [(torch.randn(600, 20), 1, some(600), False), (torch.randn(99, 8), 0, None, True)]
    ),
    "pairs": lambda command: harness.check_statistics(
        command,
        [(x.bfloat16(), None, None, True) for x in (torch.randn(2 * STEP), torch.zeros(2 * STEP))],
    ),
    "many": lambda command: harness.check_many(
        command, [torch.randn(9), torch.ones(17 * STEP)], True
    ),
    "streams": lambda command: harness.check_steps(command, torch.randn(30, 4), 1),
    "difference": lambda command: harness.check_differences(command, [torch.randn(2, 2_100)]),
    "ring": lambda command: harness.check_copies(command, [(torch.randn(2_048), torch.float32)]),
}


@pytest.mark.parametrize("case", SMALL_CASES)
def test_no_races(tsan, case):
    SMALL_CASES[case]([*tsan, "1", "forwards"])


def synchronisation_sites():
    for path in sorted(ROOT.glob("csrc/cuda/*.cu*")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if call := re.search(r"\b(__syncthreads|__threadfence|atomic[A-Z]\w+)\(", line):
                yield pytest.param(path.name, str(number), id=f"{path.name}:{number}:{call[1]}")


@pytest.mark.parametrize(("file", "line"), list(synchronisation_sites()))
def test_each_barrier_fence_and_atomic_is_missed(tsan, file, line):
    """Without any one of them the tests turn red, which shows that they can."""
    with pytest.raises(AssertionError, match="ThreadSanitizer: data race"):  # noqa: PT012
        for check in SMALL_CASES.values():
            check([*tsan, "1", "forwards", file, line])
