"""Compiles the CUDA kernels with nvcc alone, so that it needs neither a GPU nor a CUDA torch."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

SWITCH = "PYHOOKEXT_CUDA"
_NARROWING = "TORCH_CUDA_ARCH_LIST"
_OLDEST_TOOLKIT = (11, 7)  # For __grid_constant__.
_VOLTA, _TURING = 70, 75
# The names that torch takes in its list.
_NAMED = {
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere": "8.0;8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0;10.3;12.0;12.1+PTX",
    "blackwell+tegra": "11.0",
}
# Without fused multiply-adds that the source does not spell out, the GPU rounds as the CPU does.
_FLAGS = ["-std=c++17", "-O3", "--fmad=false", "-Icsrc"]
_HOST_FLAGS = "-fPIC,-fvisibility=hidden,-Wall,-Wextra"


class NoCudaError(Exception):
    """Says why the CUDA kernels cannot be built."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: str
    architectures: list[int]
    runtime: Path

    def __str__(self) -> str:
        return f"nvcc {self.version} for {' '.join(f'sm_{n}' for n in self.architectures)} and PTX"

    def compile(self, source: Path, folder: Path, *flags: str) -> Path:
        """Architectures share a PTX, which makes a build several times quicker."""
        command = [self.nvcc, *_FLAGS, f"-Xcompiler={_HOST_FLAGS}", *flags]
        command.append(f"--threads={os.environ.get('MAX_JOBS') or 0}")
        # Volta and Turing lack the packed minimum and maximum, so each has a PTX of its own.
        later = [n for n in self.architectures if n > _TURING]
        for n in self.architectures:
            command.append(f"-gencode=arch=compute_{later[0] if n in later else n},code=sm_{n}")
        portable = f"compute_{(later or self.architectures)[0]}"
        command.append(f"-gencode=arch={portable},code={portable}")
        # nvcc takes a compiler's name and no more, so with a launcher it keeps its own default.
        if len(compiler := shlex.split(os.environ.get("CXX", ""))) == 1:
            command += ["-ccbin", *compiler]
        folder.mkdir(parents=True, exist_ok=True)
        target = folder / f"{source.name}.o"
        _run(*command, "-c", source, "-o", target)
        return target


def stop_if_required(cause: str) -> None:
    if _switch() == "1":
        sys.exit(f"pyhookext: {SWITCH}=1 asks for the CUDA kernels, but {cause}.")


def find() -> Toolkit:
    if _switch() == "0":
        raise NoCudaError(f"{SWITCH}=0 was set")
    nvcc = _find_nvcc()
    release = re.search(r"release (\d+)\.(\d+)", _run(nvcc, "--version"))
    if not release or tuple(map(int, release.groups())) < _OLDEST_TOOLKIT:
        found = release.group() if release else "of an unknown release"
        raise NoCudaError(f"{nvcc} is {found}, and 11.7 or later is needed")
    supported = map(int, re.findall(r"sm_(\d+)\b", _run(nvcc, "--list-gpu-code")))
    chosen = architectures(supported, os.environ.get(_NARROWING, ""))
    return Toolkit(nvcc, ".".join(release.groups()), chosen, _find_runtime(nvcc))


def architectures(supported: Iterable[int], wanted: str) -> list[int]:
    """Those to compile for, oldest first. `wanted` is in the syntax of TORCH_CUDA_ARCH_LIST."""
    usable = sorted(n for n in supported if n >= _VOLTA)
    entries = re.split(r"[;,\s]+", wanted.strip().lower())
    asked = set()
    for entry in ";".join(_NAMED.get(each, each) for each in entries).split(";"):
        if number := re.fullmatch(r"(\d+)\.(\d)[af]?(\+ptx)?", entry, re.IGNORECASE):
            asked.add(int(number[1] + number[2]))
    if not wanted.strip():
        # Code for one GPU runs on the later ones of its major version.
        return sorted({n // 10: n for n in reversed(usable)}.values())
    # Images set one list for all packages, so entries that do not apply here are passed over.
    if chosen := sorted(asked.intersection(usable)):
        return chosen
    choices = ", ".join(f"{n / 10}" for n in usable)
    raise NoCudaError(f"{_NARROWING} is {wanted!r}, which names none of {choices}")


def _switch() -> str:
    value = os.environ.get(SWITCH, "").strip()
    if value not in ("", "0", "1"):
        sys.exit(f"pyhookext: expected {SWITCH} to be 0, 1 or unset, but found {value!r}.")
    return value


def _find_nvcc() -> str:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    places = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    if nvcc := next(filter(None, map(shutil.which, places)), None):
        return nvcc
    raise NoCudaError("there was no nvcc in CUDA_HOME, on the PATH or in /usr/local/cuda")


def _find_runtime(nvcc: str) -> Path:
    """nvcc may be a link or a wrapper, so only it knows where its toolkit lies."""
    plan = _run(nvcc, "--dryrun", "-c", "-x", "cu", os.devnull)
    folders = [quoted or bare for quoted, bare in re.findall(r'"-L([^"]+)"|\s-L(\S+)', plan)]
    folders += [
        f"{top}/{name}" for top in re.findall(r" TOP=(.+)", plan) for name in ("lib64", "lib")
    ]
    # Debian's toolkit keeps it among the system's libraries.
    folders += map(str, Path("/usr/lib").glob("*-linux-gnu"))
    for folder in folders:
        if (runtime := Path(folder, "libcudart_static.a")).exists():
            return runtime.resolve()
    raise NoCudaError(f"the toolkit of {nvcc} has no libcudart_static.a")


def _run(*command: str | Path) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise NoCudaError(f"{command[0]} did not start: {error}") from error
    output = done.stdout + done.stderr
    if done.returncode:
        print(shlex.join(map(str, command)), output, sep="\n", file=sys.stderr)
        lines = output.strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if re.search("error|fatal", line)), lines[-1])
        raise NoCudaError(f"nvcc failed: {cause.strip()[:300]}")
    return output
