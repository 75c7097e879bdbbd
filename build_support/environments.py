"""The environments in which wheels are built and checked. They are kept for the next run.

Compilers and Pythons come from conda-forge, and Python packages from PyPI through uv, whose cache
lets all environments share one copy of each torch.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("PYHOOKEXT_WHEEL_ENVS") or ROOT / ".venv-wheel").resolve()
OLDEST_TORCH = "torch==2.10.*"

_NO_MICROMAMBA = """\
pyhookext: this needs micromamba, which fetches the compilers and Python from conda-forge.
It is one file and needs no root. Put it on the PATH, with `conda install -c conda-forge micromamba`
or as https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html says."""
# They would lead a child to this machine's packages or compilers, or change what it builds.
_NOT_INHERITED = (
    *("PYTHON", "PYHOOKEXT_", "CUDA_HOME", "CUDA_PATH", "NVCC_", "TORCH_CUDA_ARCH_LIST"),
    *("CC", "CXX", "CFLAGS", "CPPFLAGS", "CPATH", "LD", "LIBRARY_PATH"),
)


def run(*command: str | Path, cwd: Path = ROOT, **variables: str) -> None:
    print("+", shlex.join(map(str, command)), flush=True)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    if status := subprocess.call(command, cwd=cwd, env=inherited | variables):
        sys.exit(f"pyhookext: {Path(command[0]).name} ended with status {status}.")


def conda(name: str, *packages: str) -> Path:
    """The `bin` folder of an environment with these packages."""
    folder = HOME / name
    # Written last, so that an environment that is outdated or half made is made anew.
    listing, wanted = folder / "packages.txt", "\n".join(packages)
    if not listing.exists() or listing.read_text() != wanted:
        micromamba = shutil.which(os.environ.get("MAMBA_EXE") or "micromamba")
        if micromamba is None:
            sys.exit(_NO_MICROMAMBA)
        shutil.rmtree(folder, ignore_errors=True)
        channel = "--override-channels", "--channel", "conda-forge"
        run(micromamba, "create", "--quiet", "--yes", "--prefix", folder, *channel, *packages)
        listing.write_text(wanted)
    return folder / "bin"


def new_venv(name: str, python: str) -> Path:
    """The `bin` folder of an empty environment, for a version such as `3.12`."""
    interpreter = conda(f"python-{python}", f"python={python}") / "python"
    run(conda("uv", "uv") / "uv", "venv", "--quiet", "--clear", "-p", interpreter, HOME / name)
    return HOME / name / "bin"


def install(venv: Path, *arguments: str | Path) -> None:
    run(conda("uv", "uv") / "uv", "pip", "install", "--quiet", "-p", venv / "python", *arguments)
