"""Builds `pyhookext._C`. Everything else about the package is in pyproject.toml."""

import json
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent / "build_support"))
import cuda_toolkit

COMPILE_FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    # These three let loops vectorise and, unlike -ffast-math, change no result.
    "-fno-wrapv",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-Wall",
    "-Wextra",
]
HOW_TO_GET_THE_KERNELS = """\
pyhookext: this torch is built for CUDA, and GPU tensors will take a much slower path. For the
kernels, run `make wheel` in a clone, which needs no CUDA toolkit, and install the wheel in dist/.
Or install nvcc (`conda install -c conda-forge cuda-nvcc`), then reinstall with PYHOOKEXT_CUDA=1 and
`--no-cache-dir`."""


def native_files(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path("csrc").rglob(pattern))


def missing_tool() -> str | None:
    """What keeps this machine from compiling the extension."""
    if sys.platform == "win32":
        return "the kernels need GCC or Clang, and do not build on Windows"
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler):
        return f"there is no C++ compiler named {compiler!r}"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are not installed (python3-dev)"
    return None


def add_cuda(extension: Extension, folder: Path, strict: bool, torch_has_cuda: bool) -> None:
    """A broken toolkit costs the CUDA kernels, not the install, unless they are forced on."""
    try:
        toolkit = cuda_toolkit.find()
        flags = ["-Werror=all-warnings"] if strict else []
        objects = [toolkit.compile(Path(each), folder, *flags) for each in native_files("*.cu")]
    except cuda_toolkit.NoCudaError as cause:
        cuda_toolkit.stop_if_required(str(cause))
        print(f"pyhookext: building without CUDA kernels: {cause}", file=sys.stderr)
        if torch_has_cuda and os.environ.get(cuda_toolkit.SWITCH) != "0":
            print(HOW_TO_GET_THE_KERNELS, file=sys.stderr)
        objects, outcome = [], str(cause)
    else:
        outcome = str(toolkit)
        extension.extra_objects += map(str, [*objects, toolkit.runtime])
        extension.libraries += ["dl", "rt", "pthread"]
        # Our copy of the CUDA runtime and torch's must not see each other's symbols.
        extension.extra_link_args.append("-Wl,--exclude-libs,ALL")
    # In a header, because a compiler's message would not survive the quoting of a command line.
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cuda_build.h").write_text(
        f"#define HX_HAS_CUDA {int(bool(objects))}\n"
        f"#define HX_CUDA_BUILD {json.dumps(ascii(outcome)[1:-1])}\n"
    )
    extension.include_dirs.append(str(folder.resolve()))


class BuildAgainstTorch(build_ext):
    """Imports torch only to compile, so that metadata and an sdist can be made without it."""

    def run(self) -> None:
        import pybind11
        import torch
        from torch.utils import cpp_extension

        (extension,) = self.extensions
        extension.include_dirs.append(str(Path("csrc").resolve()))
        # As system headers, other projects' warnings are not ours.
        for folder in (pybind11.get_include(), *cpp_extension.include_paths()):
            extension.extra_compile_args += ["-isystem", folder]
        extension.extra_compile_args.append(f'-DHX_TORCH_HEADERS="{torch.__version__}"')
        if strict := os.environ.get("PYHOOKEXT_WERROR") == "1":
            extension.extra_compile_args.append("-Werror")
        add_cuda(extension, Path(self.build_temp), strict, bool(torch.version.cuda))
        extension.library_dirs += cpp_extension.library_paths()

        builder = cpp_extension.BuildExtension(self.distribution)
        for option in ("build_lib", "build_temp", "inplace", "editable_mode"):
            setattr(builder, option, getattr(self, option))
        # Nothing tells an earlier build with other CUDA settings from this one.
        builder.force = True
        builder.ensure_finalized()
        builder.run()


def extensions() -> list[Extension]:
    if cause := missing_tool():
        cuda_toolkit.stop_if_required(cause)
        print(f"pyhookext: installing without native kernels: {cause}", file=sys.stderr)
        return []
    return [
        Extension(
            "pyhookext._C",
            sources=native_files("*.cpp"),
            depends=native_files("*.h", "*.cuh", "*.cu"),
            # The stable ABI lives in this one library, which `import torch` has already loaded.
            libraries=["torch_cpu"],
            extra_compile_args=list(COMPILE_FLAGS),
            language="c++",
        )
    ]


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildAgainstTorch})
