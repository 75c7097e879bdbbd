"""A build backend that compiles against the torch that is already installed.

Listing torch in `build-system.requires` would make pip download a second copy of several GB.
"""

import importlib.util
import os
import subprocess
import sys
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403  (the hooks that need no change)

_TORCH_REQUIREMENT = "torch>=2.10"
_PRINT_TORCH_FOLDER = """
import importlib.metadata as metadata
torch = metadata.distribution("torch")
if tuple(map(int, torch.version.split(".")[:2])) >= (2, 10):
    print(torch.locate_file(""))
"""


def _borrow_installed_torch() -> bool:
    """Make the target environment's torch importable, and say whether there is one."""
    if importlib.util.find_spec("torch"):
        return True
    # These two variables are how pip hides the target environment from a build.
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in hiding}
    folder = subprocess.run(
        [sys.executable, "-c", _PRINT_TORCH_FOLDER],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    ).stdout.strip()
    if folder:
        sys.path.append(folder)
    return bool(folder)


_HAS_TORCH = _borrow_installed_torch()


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    requirements = build_meta.get_requires_for_build_wheel(config_settings)
    return requirements if _HAS_TORCH else [*requirements, _TORCH_REQUIREMENT]


get_requires_for_build_editable = get_requires_for_build_wheel
