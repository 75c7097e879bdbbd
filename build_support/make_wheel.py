"""`make wheel`: the source distribution, and from it a manylinux wheel with the CUDA kernels."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import OLDEST_TORCH, ROOT, conda, install, new_venv, run

# CUDA 13 needs driver 580 and has no code for Volta. CUDA 12 needs driver 525.
_TOOLCHAIN = (
    *("cuda-version=12.8", "cuda-nvcc-tools", "cuda-nvcc-impl"),
    *("cuda-cudart-static", "cuda-cudart-dev"),
    *("gcc=13", "gxx=13", "binutils", "sysroot_linux-64=2.28", "patchelf"),
)
_TOOLS = ("auditwheel>=6.2", "build", "ninja", "pybind11", "setuptools>=77", "wheel")
_PLATFORM = "manylinux_2_28_x86_64"
_ONLY_THE_ENTRY_POINT = "{ global: PyInit__C; local: *; };"


def version_of(python: str) -> str:
    """`3.12`, from that, from `python3.12` or from any interpreter."""
    text = python
    if shutil.which(python) and not re.fullmatch(r"python3\.\d+", python):
        program = "import sys; print('%d.%d' % sys.version_info[:2])"
        text = subprocess.check_output([python, "-c", program], text=True).strip()
    found = re.fullmatch(r"(?:python)?(3\.[1-9]\d)", text)
    if not found:
        sys.exit(f"pyhookext: expected PYTHON to be 3.10 or later, as in 3.12, but found {text!r}.")
    return found[1]


def make_wheel(python: str) -> Path:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("pyhookext: wheels are built on x86-64 Linux. Elsewhere, use `pip install .`.")
    toolchain, venv = conda("toolchain", *_TOOLCHAIN), new_venv(f"build-{python}", python)
    # What compiles with the oldest headers can need nothing that a later torch has added.
    install(venv, OLDEST_TORCH, *_TOOLS)
    path = os.pathsep.join(map(str, (venv, toolchain, os.defpath)))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (exports := scratch / "exports.map").write_text(_ONLY_THE_ENTRY_POINT)
        # The libstdc++ of GCC 13 is newer than manylinux allows, so the module has a private copy.
        link = f"g++ -shared -s -static-libstdc++ -Wl,--version-script={exports}"
        run(
            *(venv / "python", "-m", "build", "--no-isolation", "--outdir", scratch / "built"),
            PATH=path,
            PYHOOKEXT_CUDA="1",
            CC="gcc",
            CXX="g++",
            LDSHARED=link,
            LDCXXSHARED=link,
        )
        (sdist,), (built,) = scratch.glob("built/*.tar.gz"), scratch.glob("built/*.whl")
        run(venv / "wheel", "unpack", "--dest", scratch / "unpacked", built)
        # conda-forge's compiler has put its own folder there.
        run(toolchain / "patchelf", "--remove-rpath", *scratch.glob("unpacked/*/pyhookext/*.so"))
        run(venv / "wheel", "pack", "--dest-dir", built.parent, *scratch.glob("unpacked/*"))
        # It fails on any symbol that is too new. `import torch` has loaded the excluded library.
        options = "--plat", _PLATFORM, "--only-plat", "--exclude", "libtorch_cpu.so"
        run(venv / "auditwheel", "repair", *options, "-w", scratch / "audited", built, PATH=path)
        (dist := ROOT / "dist").mkdir(exist_ok=True)
        shutil.copy(sdist, dist)
        (audited,) = scratch.glob("audited/*.whl")
        return Path(shutil.copy(audited, dist))


if __name__ == "__main__":
    print(make_wheel(version_of(sys.argv[1])))
