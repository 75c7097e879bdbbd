"""From what a user calls a device to one that this machine has."""

import re

import torch

from pyhookext.errors import Error, InvalidTypeError, type_name

DeviceLike = str | int | torch.device

# In the order that "auto" prefers them.
_ACCELERATORS = ("cuda", "xpu", "mps")


class DeviceError(Error, ValueError, RuntimeError):
    """This machine has no such device."""


def resolve_device(device: DeviceLike = "auto") -> torch.device:
    """The device that `device` names, or an error that lists the devices there are.

    `"auto"` is the current accelerator, or the CPU if there is none. A number is the accelerator
    with that index. An accelerator always comes back with its index, as on a tensor.
    """
    if isinstance(device, bool) or not isinstance(device, DeviceLike):
        raise InvalidTypeError(
            f"Expected a device such as 'auto', 'cuda:1' or 1, but found {type_name(device)}."
        )
    text = str(device).strip().lower()
    if text == "auto":
        text = next(iter(_accelerators()), "cpu")
    elif text.isdecimal():
        text = f"{next(iter(_accelerators()), 'cuda')}:{text}"
    # Parsed here because torch wraps an index past 127 around.
    parts = re.fullmatch(r"([a-z_]+)(?::(\d+))?", text)
    if parts:
        kind, index = parts[1], int(parts[2]) if parts[2] else None
        if kind in ("cpu", "meta") and not index:
            return torch.device(kind)
        if (index or 0) < _count(kind):
            return torch.device(kind, _current(kind) if index is None else index)
    there = ["cpu", *(f"{kind}:{i}" for kind in _accelerators() for i in range(_count(kind)))]
    cpu_build = text.startswith("cuda") and not _count("cuda") and not torch.version.cuda
    why = f" (torch {torch.__version__} was built without CUDA)" if cpu_build else ""
    raise DeviceError(
        f"Expected a device of this machine, but found {text!r}{why}. "
        f"Use 'auto' or one of: {', '.join(there)}."
    )


def _accelerators() -> list[str]:
    built = torch.accelerator.current_accelerator()
    kinds = dict.fromkeys([*_ACCELERATORS, *([built.type] if built else [])])
    return [kind for kind in kinds if _count(kind)]


def _count(kind: str) -> int:
    backend = vars(torch).get(kind)
    if backend is None or kind == "cpu" or not hasattr(backend, "device_count"):
        return 0
    return int(backend.device_count()) if kind != "accelerator" and backend.is_available() else 0


def _current(kind: str) -> int:
    backend = getattr(torch, kind)
    # Asking any sooner would start the driver, after which the process cannot fork.
    started = hasattr(backend, "is_initialized") and backend.is_initialized()
    return int(backend.current_device()) if started else 0
