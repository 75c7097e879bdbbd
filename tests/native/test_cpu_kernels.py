"""The CPU kernels outside Python: under sanitizers, and on another architecture."""

import platform

import pytest

from pyhookext.kernels import backends
from tests.native import harness
from tests.support import ROOT, need_tool, run

pytestmark = pytest.mark.slow


def build(compiler, program, *flags):
    need_tool(compiler)
    sources = [*ROOT.glob("csrc/cpu/*.cpp"), ROOT / "tests/native/cpu_main.cpp"]
    strict = ("-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread")
    run(compiler, *strict, "-Icsrc", *flags, *sources, "-o", program)
    return program


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    program = tmp_path_factory.mktemp("sanitized") / "kernels"
    checks = "-fsanitize=address,undefined,float-cast-overflow"
    return build("g++", program, "-O1", checks, "-fno-sanitize-recover=all")


@pytest.mark.parametrize("instruction_set", backends.cpu_backends()[:-1])
def test_under_asan_and_ubsan(sanitized, instruction_set):
    harness.check_hard_inputs([sanitized, instruction_set])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests run natively here")
def test_on_aarch64(tmp_path):
    need_tool("qemu-aarch64")
    program = build("aarch64-linux-gnu-g++", tmp_path / "kernels", "-O3", "-static")
    for instruction_set in ("neon", "baseline"):
        harness.check_hard_inputs(["qemu-aarch64", program, instruction_set])
