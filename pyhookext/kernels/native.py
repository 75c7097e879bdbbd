"""Loads the compiled module, and completes the ops that it registers."""

import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from pyhookext import torch_internals
from pyhookext.errors import InvalidValueError

_DTYPE_NAMES = """
    float32 float64 bfloat16 float16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz
    float8_e8m0fnu bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
"""
# What the ops read, as in csrc/core/elements.h.
DTYPES = frozenset(getattr(torch, name) for name in _DTYPE_NAMES.split())


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel can read `tensor` as it is."""
    return (
        type(tensor) is Tensor
        and tensor.dtype in DTYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
    )


def _why_missing() -> str:
    package = Path(__file__).parent.parent
    if (package.parent / "csrc").is_dir():
        return (
            f"Python imported the source folder {package}, which has no compiled module. Start "
            "Python in another folder, or build in place with `pip install -e .`"
        )
    return (
        "pyhookext was installed without its compiled module. Install GCC or Clang and Python's "
        "headers, then reinstall it with `--no-cache-dir`"
    )


def _load() -> tuple[ModuleType | None, str]:
    if importlib.util.find_spec("pyhookext._C") is None:
        return None, _why_missing()
    try:
        return importlib.import_module("pyhookext._C"), ""
    except ImportError as error:
        return None, f"the compiled module did not load ({error}). Reinstall pyhookext"


def _check_devices(*arguments: object) -> None:
    """All that the ops do on fake and meta tensors, since they return nothing."""
    flat = [x for each in arguments for x in (each if isinstance(each, list) else [each])]
    devices = {str(each.device) for each in flat if isinstance(each, Tensor)}
    if len(devices) > 1:
        raise InvalidValueError(
            f"Expected the input and its state on one device, but found {sorted(devices)}."
        )


extension, missing_because = _load()

if extension is not None:
    # These skip the dispatcher, unless a dispatch mode or the profiler is there to see the op.
    observers = torch_internals.op_observers()
    accumulate = extension.direct_accumulate(
        torch_internals.bare_op(torch.ops.pyhookext.accumulate.default), observers
    )
    summarise = extension.direct_summarise(observers)
    accumulate_many = torch_internals.bare_op(torch.ops.pyhookext.accumulate_many.default)
    difference = torch_internals.bare_op(torch.ops.pyhookext.difference.default)
    end_step = torch_internals.bare_op(torch.ops.pyhookext.end_step.default)
    store = torch_internals.bare_op(torch.ops.pyhookext.store.default)

    _library = torch.library.Library("pyhookext", "FRAGMENT")
    for _op in ("accumulate", "accumulate_many", "difference", "end_step", "store"):
        # Nothing here is differentiable, so callers need not pay for a detach.
        _library.impl(_op, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"pyhookext::{_op}", _check_devices, lib=_library)
