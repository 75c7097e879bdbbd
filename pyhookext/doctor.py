"""`pyhookext doctor`: what was built, which backend each device gets, and why."""

import platform
import warnings

import torch

import pyhookext
from pyhookext.errors import Error, Notice
from pyhookext.kernels import backends, native


def diagnose() -> tuple[list[tuple[str, str]], bool]:
    """Labelled lines, and whether the installation is in order."""
    extension = native.extension
    lines = [
        ("pyhookext", f"{pyhookext.__version__} in {pyhookext.__path__[0]}"),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("torch", f"{torch.__version__}, {torch.get_num_threads()} threads"),
    ]
    if extension is None:
        lines.append(("extension", f"missing: {native.missing_because}"))
    else:
        built = f"built by {extension.compiler} against torch {extension.torch_headers}"
        lines.append(("extension", f"{built}, for torch 2.10 and later"))
        lines.append(("can run", ", ".join(backends.cpu_backends())))
        outcome = "built by" if extension.has_cuda else "no kernels, because"
        lines.append(("cuda", f"{outcome} {extension.cuda_build}"))
    checks = [(str(device), *_check(device)) for device in _devices()]
    lines += [(device, outcome) for device, outcome, _ in checks]
    return lines, extension is not None and all(passed for _, _, passed in checks)


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    others = [torch.device(accelerator.type, i) for i in range(count)] if accelerator else []
    return [torch.device("cpu"), *others]


def _check(device: torch.device) -> tuple[str, bool]:
    try:
        name, reason, broken = backends.choose(device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Notice)
            stats = pyhookext.stats(torch.arange(10_001.0, device=device))
    except (Error, RuntimeError) as error:
        return f"FAILED: {error}", False
    if stats.count != 10_001 or abs(stats.mean - 5_000) > 0.01:
        return f"FAILED: {name} gave {stats} for the numbers 0 to 10000", False
    if broken:
        return f"FAILED: {reason}. The torch path stands in", False
    return f"{name} ({reason}); a test run passed", True
