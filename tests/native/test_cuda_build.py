"""The CUDA build, and what the compiler made of the kernels."""

import ctypes
import dataclasses
import os
import re
import runpy
import sys

import pytest
import torch

from build_support import cuda_toolkit
from pyhookext.kernels import native
from tests.support import ROOT, need_tool, python, run

NVCC_13 = [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121]


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    for name in ("PYHOOKEXT_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)


def test_the_module_has_the_kernels_and_keeps_its_runtime_to_itself():
    need_tool("nvcc")
    assert native.extension.has_cuda, native.extension.cuda_build
    dynamic = run("readelf", "--wide", "--dynamic", "--dyn-syms", native.extension.__file__).stdout
    assert "libtorch_cpu" in dynamic
    assert not re.findall(r"\blib\w*cuda\w*|\b_*cuda[A-Z]\w+", dynamic)


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that was built for CUDA")
def test_torch_has_the_stream_getter_where_the_ops_look():
    library = ctypes.CDLL("libtorch_cuda.so", os.RTLD_LAZY | os.RTLD_NOLOAD)
    assert library.aoti_torch_get_current_cuda_stream


@pytest.mark.parametrize(
    ("supported", "wanted", "chosen"),
    [
        (NVCC_13, "", [75, 80, 90, 100, 110, 120]),
        ([50, 70, 72, 75, 80, 86, 87], " ", [70, 80]),
        (NVCC_13, "9.0a", [90]),
        (NVCC_13, "8.6;8.0 12.0+PTX", [80, 86, 120]),
        (NVCC_13, "7.0 Maxwell Ampere;Hopper 13.0", [80, 86, 90]),
    ],
)
def test_architectures(supported, wanted, chosen):
    assert cuda_toolkit.architectures(supported, wanted) == chosen


def test_a_list_that_names_nothing_usable():
    with pytest.raises(cuda_toolkit.NoCudaError, match=r"'6\.1;sm90'.*none of 7\.5, 8\.0"):
        cuda_toolkit.architectures(NVCC_13, "6.1;sm90")


def test_no_nvcc(monkeypatch):
    monkeypatch.setattr(cuda_toolkit.shutil, "which", lambda name: None)
    with pytest.raises(cuda_toolkit.NoCudaError, match="no nvcc"):
        cuda_toolkit.find()


@pytest.mark.parametrize(
    ("torch_has_cuda", "switch", "advised"),
    [(True, "", True), (True, "0", False), (False, "", False)],
)
def test_beside_a_cuda_torch_it_says_how_to_get_the_kernels(
    tmp_path, monkeypatch, capsys, torch_has_cuda, switch, advised
):
    monkeypatch.setattr("setuptools.setup", lambda **settings: None)
    monkeypatch.setattr(cuda_toolkit.shutil, "which", lambda name: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYHOOKEXT_CUDA", switch)
    setup = runpy.run_path(ROOT / "setup.py")
    setup["add_cuda"](setup["Extension"]("name", []), tmp_path, False, torch_has_cuda)
    assert ("make wheel" in capsys.readouterr().err) == advised


def stand_in_for_nvcc(folder, script):
    nvcc = folder / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\n{script}\n")
    nvcc.chmod(0o755)
    return str(folder)


def test_an_old_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", stand_in_for_nvcc(tmp_path, "echo release 11.5, V11.5.119"))
    with pytest.raises(cuda_toolkit.NoCudaError, match=r"release 11\.5, and 11\.7 or later"):
        cuda_toolkit.find()


@pytest.mark.slow
@pytest.mark.parametrize("switch", ["", "1", "yes"])
def test_a_broken_toolkit_stops_only_a_build_that_requires_it(tmp_path, switch):
    need_tool("nvcc")
    complaint = 'error: "unsupported GNU version"'
    script = f"""case "$*" in *.cu\\ *) echo '{complaint}'; exit 1;; esac; exec nvcc "$@\""""
    program = f"""
import pathlib, runpy, setuptools
setuptools.setup = lambda **settings: None
setup = runpy.run_path("setup.py")
setup["add_cuda"](*setup["extensions"](), pathlib.Path({str(tmp_path)!r}), False, False)
"""
    variables = {"CUDA_HOME": stand_in_for_nvcc(tmp_path, script), "PYHOOKEXT_CUDA": switch}
    said = python("-c", program, status=int(bool(switch)), **variables).stderr.splitlines()[-1]
    assert ("0, 1 or unset" if switch == "yes" else complaint) in said
    if not switch:
        definitions = run("g++", "-E", "-dM", tmp_path / "cuda_build.h").stdout
        assert "HX_HAS_CUDA 0" in definitions
        assert "unsupported GNU version" in definitions


@dataclasses.dataclass
class Compiled:
    toolkit: cuda_toolkit.Toolkit
    objects: list
    report: str
    ptx: str


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Every architecture, whatever the module under test was built for."""
    need_tool("nvcc")
    folder, reports, run_nvcc = tmp_path_factory.mktemp("cuda"), [], cuda_toolkit._run
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        for name in ("PYHOOKEXT_CUDA", "TORCH_CUDA_ARCH_LIST"):
            patch.delenv(name, raising=False)
        toolkit = cuda_toolkit.find()
        patch.setattr(cuda_toolkit, "_run", lambda *command: reports.append(run_nvcc(*command)))
        flags = ("-Xptxas=-v", "-Werror=all-warnings", "--keep", f"--keep-dir={folder}")
        objects = [toolkit.compile(each, folder, *flags) for each in ROOT.glob("csrc/cuda/*.cu")]
    ptx = "".join(each.read_text() for each in folder.glob("*.compute_80.ptx"))
    return Compiled(toolkit, objects, "".join(reports), ptx)


@pytest.mark.slow
def test_no_architecture_spills(compiled):
    entries = re.findall(r"entry function '\w+' for 'sm_(\d+)'", compiled.report)
    assert sorted(map(int, entries)) == sorted(compiled.toolkit.architectures * 11)
    uses = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", compiled.report)
    assert set(uses) == {"0"}


def main_loop(ptx, kernel):
    """The instructions that can run between two loads of the input with no barrier in between."""
    (body,) = re.findall(rf"\.entry \w*{kernel}.*?\n}}\n", ptx, re.DOTALL)
    lines = [line.strip() for line in body.splitlines()]
    labels = {line[:-1]: place for place, line in enumerate(lines) if line.endswith(":")}
    edges = set()
    for place, line in enumerate(lines[:-1]):
        if jump := re.search(r"\bbra\S*\s+(\S+);", line):
            edges.add((place, labels[jump[1]]))
        if not line.startswith(("bra", "ret", "bar")):
            edges.add((place, place + 1))

    def reachable(pairs):
        following, found = {}, set()
        for start, end in pairs:
            following.setdefault(start, []).append(end)
        pending = [place for place, line in enumerate(lines) if line.startswith("ld.global.nc")]
        while pending:
            new = set(following.get(pending.pop(), [])) - found
            found |= new
            pending += new
        return found

    inside = reachable(edges) & reachable((end, start) for start, end in edges)
    return "\n".join(lines[place] for place in sorted(inside))


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["DenseReader", "VectorReader", "ElementReaderIf"])
def test_the_main_loop(compiled, reader):
    loop = main_loop(compiled.ptx, reader)
    assert "fma.rn.f32" in loop
    assert "atom.shared" in loop
    assert not re.findall(r"\b(?:add|sub|mul|fma|div|rcp|min|max|setp)\S*\.f64", loop)
    assert not re.findall(r"\b(?:div|rem)\.[su]64", loop)
    # Eight for a batch of float32, and four for one of 16-bit values.
    vectors = len(re.findall(r"ld\.global\.nc\.v4\.[ub]32", loop))
    assert vectors == (0 if reader.startswith("Element") else 12)


@pytest.mark.slow
@pytest.mark.parametrize(("reader", "vectors"), [("DensePairs", 4), ("ColumnPairs", 0)])
def test_the_packed_loop(compiled, reader, vectors):
    loop = main_loop(compiled.ptx, rf"accumulate_kernel\w*{reader}")
    assert "min.f16x2" in loop
    assert not re.findall(r"\b(?:add|sub|mul|fma|div|rcp|min|max|setp)\S*\.f64", loop)
    assert not re.findall(r"\b(?:div|rem)\.[su]64", loop)
    assert len(re.findall(r"ld\.global\.nc\.v4\.[ub]32", loop)) == vectors


@pytest.mark.slow
def test_without_a_gpu_a_call_fails_with_the_cause(compiled, tmp_path):
    (tmp_path / "main.cpp").write_text("""
        #include <cstdio>
        #include <stdexcept>
        #include "cuda/kernels.h"
        template <class Call> void attempt(Call call) {
          try { call(); } catch (const std::runtime_error& error) { std::puts(error.what()); }
        }
        int main() {
          attempt([] { hx::cuda::context_for(0, nullptr); });
          attempt([] { hx::cuda::end_step({nullptr, 1}, {nullptr, nullptr, 1, 0}, 1); });
        }""")
    inputs = (tmp_path / "main.cpp", *compiled.objects, compiled.toolkit.runtime)
    run("g++", "-std=c++17", "-Icsrc", *inputs, "-ldl", "-lrt", "-pthread", "-o", tmp_path / "main")
    said = run(tmp_path / "main", CUDA_VISIBLE_DEVICES="").stdout
    assert re.fullmatch(r"CUDA could not find.*\(cudaError\w+\)\nCUDA could not launch.*\n", said)
