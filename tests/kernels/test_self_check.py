"""The self-check, on the CPU kernels, and the choice that follows from it."""

import pytest
import torch

import pyhookext as hx
from pyhookext import doctor
from pyhookext.errors import Notice
from pyhookext.kernels import backends, native, self_check
from tests.support import forget_backend, python

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
check = self_check.failure.__wrapped__


def test_it_passes_and_leaves_no_trace():
    generator = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert check(CPU) is None
    assert torch.get_rng_state().equal(generator)


def spoil_first(index, change):
    return lambda arguments: arguments[index] is None or change(arguments[index].view(-1))


FAULTS = {
    "a count": ("accumulate", spoil_first(1, lambda words: words[0].add_(1)), "float32"),
    "the mean": ("accumulate", spoil_first(1, lambda w: w.view(torch.double)[5].add_(1e-3)), "fl"),
    "a bin": ("accumulate", spoil_first(2, lambda counters: counters[3].add_(1)), "float32"),
    "a channel": ("accumulate", spoil_first(9, lambda words: words[-1].zero_()), "bfloat16 rows"),
    "one of many": ("accumulate_many", spoil_first(1, lambda w: w[-1].zero_()), "many tensors"),
    "a place": ("difference", spoil_first(2, lambda words: words[2].add_(1)), "a difference"),
    "a gap": ("difference", spoil_first(2, lambda words: words[-2].zero_()), "a difference"),
    "the step": ("end_step", lambda arguments: arguments[0][0][0, -1].zero_(), "float32"),
    "a slot": ("store", spoil_first(1, lambda slots: slots[-1].add_(1)), "a cast"),
    "the cursor": ("store", spoil_first(2, lambda cursor: cursor[1].add_(1)), "a cast"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_notices_a_wrong_answer(monkeypatch, fault):
    name, spoil, case = FAULTS[fault]
    op = getattr(native, name)
    monkeypatch.setattr(native, name, lambda *arguments: (op(*arguments), spoil(arguments)))
    assert f"wrong answer for {case}" in check(CPU)


@pytest.fixture
def pretended_gpu(monkeypatch):
    """A GPU whose checks run on the CPU."""
    monkeypatch.setattr(native.extension, "has_cuda", True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(self_check, "failure", lambda device: check(CPU))
    forget_backend()
    yield
    forget_backend()


def test_a_gpu_that_passes_gets_the_kernels(pretended_gpu):
    assert [hx.backend(each) for each in ("cuda", 0, 1)] == ["cuda", "cuda", "torch"]
    assert backends.is_native(GPU)


def test_a_failed_launch_warns_once_and_fails_the_doctor(pretended_gpu, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("CUDA could not launch a kernel: no kernel image\nframe #0")

    monkeypatch.setattr(native, "store", refuse)
    with pytest.warns(Notice, match=r"self-check: CUDA could not launch.*image\.$") as notices:
        assert [backends.is_native(GPU), backends.is_native(GPU)] == [False, False]
    assert len(notices) == 1

    choice = backends.choose(GPU)
    with monkeypatch.context() as patch:
        patch.setattr(backends, "choose", lambda device: choice)
        lines, in_order = doctor.diagnose()
    assert not in_order
    assert dict(lines)["cpu"].startswith("FAILED: the CUDA kernels")


def test_a_build_without_cuda_says_how_to_get_it(pretended_gpu, monkeypatch):
    monkeypatch.setattr(native.extension, "has_cuda", False)
    with pytest.warns(Notice, match="without CUDA kernels.*PYHOOKEXT_CUDA=1"):
        assert not backends.is_native(GPU)


@pytest.mark.slow
def test_required_gpu_tests_fail_where_they_would_be_skipped():
    test = "tests/gpu/test_statistics.py::test_the_kernels_are_in_use"
    variables = {"PYHOOKEXT_REQUIRE_CUDA": "1", "PYHOOKEXT_BACKEND": "torch"}
    assert "no CUDA kernels on cuda:0" in python("-m", "pytest", test, status=1, **variables).stdout
