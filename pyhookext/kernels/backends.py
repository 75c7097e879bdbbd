"""Which implementation each device gets, and why."""

import functools
import os
from typing import NamedTuple

import torch

from pyhookext.errors import InvalidValueError, notify
from pyhookext.kernels import native, self_check

FORCING_VARIABLE = "PYHOOKEXT_BACKEND"


class Choice(NamedTuple):
    backend: str
    reason: str
    # Whether there are kernels for the device, and they do not work.
    broken: bool = False


def cpu_backends() -> list[str]:
    """What this machine can run, fastest first."""
    return [*(native.extension.instruction_sets() if native.extension else []), "torch"]


@functools.cache
def choose(device: torch.device) -> Choice:
    if native.extension is None:
        return Choice("torch", native.missing_because)
    available = cpu_backends()
    forced = os.environ.get(FORCING_VARIABLE, "").strip().lower()
    if forced and forced not in available:
        raise InvalidValueError(
            f"Expected {FORCING_VARIABLE} to be one of {', '.join(available)} on this machine, "
            f"but found {forced!r}. Unset it to get the fastest."
        )
    if forced == "torch":
        return Choice("torch", f"{FORCING_VARIABLE} asks for it")
    if device.type == "cuda":
        return _choose_for_gpu(device)
    if device.type != "cpu":
        return Choice("torch", f"this build has no kernels for {device.type} devices")
    native.extension.use_instruction_set(forced or available[0])
    if forced:
        return Choice(forced, f"{FORCING_VARIABLE} asks for it")
    return Choice(available[0], "the widest instruction set that this processor has")


def _choose_for_gpu(device: torch.device) -> Choice:
    assert native.extension is not None
    if torch.version.hip:
        return Choice("torch", "there are no kernels for ROCm")
    if not native.extension.has_cuda:
        return Choice(
            "torch",
            f"it was built without CUDA kernels, because {native.extension.cuda_build}. Install "
            "the wheel that `make wheel` builds in a clone, which needs no CUDA toolkit. Or "
            "install nvcc, then reinstall with PYHOOKEXT_CUDA=1 and `--no-cache-dir`",
        )
    if (device.index or 0) >= torch.cuda.device_count() or not torch.cuda.is_available():
        return Choice("torch", "torch finds no such GPU")
    if device.index is None:
        return choose(torch.device("cuda", torch.cuda.current_device()))
    if cause := self_check.failure(device):
        built = native.extension.cuda_build
        return Choice("torch", f"the CUDA kernels ({built}) failed their self-check: {cause}", True)
    return Choice("cuda", "the kernels passed their self-check")


@functools.cache
def is_native(device: torch.device) -> bool:
    """Whether `device` has native kernels. Says so, once, when it has not."""
    name, reason, _ = choose(device)
    if name == "torch":
        message = f"pyhookext uses plain torch ops on {device}, which is much slower: {reason}."
        notify(message)
    return name != "torch"


def backend(device: torch.device | str | int = "cpu") -> str:
    """The implementation that tensors on `device` get.

    One of "avx512", "avx2", "neon", "baseline", "cuda" and "torch".
    """
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidValueError(
            f"Expected a device such as 'cpu' or 'cuda:0', but found {device!r}."
        ) from error
    return choose(parsed).backend
