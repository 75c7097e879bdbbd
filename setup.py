"""Builds `pyhookext._C`. Everything else about the package is in pyproject.toml."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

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
        if os.environ.get("PYHOOKEXT_WERROR") == "1":
            extension.extra_compile_args.append("-Werror")
        extension.library_dirs += cpp_extension.library_paths()

        builder = cpp_extension.BuildExtension(self.distribution)
        for option in ("build_lib", "build_temp", "inplace", "force", "editable_mode"):
            setattr(builder, option, getattr(self, option))
        builder.ensure_finalized()
        builder.run()


def extensions() -> list[Extension]:
    if cause := missing_tool():
        print(f"pyhookext: installing without native kernels: {cause}", file=sys.stderr)
        return []
    return [
        Extension(
            "pyhookext._C",
            sources=native_files("*.cpp"),
            depends=native_files("*.h"),
            # The stable ABI lives in this one library, which `import torch` has already loaded.
            libraries=["torch_cpu"],
            extra_compile_args=list(COMPILE_FLAGS),
            language="c++",
        )
    ]


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildAgainstTorch})
