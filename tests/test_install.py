"""Real installs, into new environments that can see this one's torch."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import pyhookext as hx
from tests.support import ROOT, need_tool, python, run

pytestmark = pytest.mark.slow
CPU_ONLY = {"PYHOOKEXT_CUDA": "0"}


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=ignored)
    return folder


@pytest.fixture
def venv(tmp_path):
    folder = tmp_path / "venv"
    python("-m", "venv", folder)
    packages = sysconfig.get_path("purelib", vars={"base": folder})
    Path(packages, "borrowed.pth").write_text(str(Path(torch.__file__).parent.parent))
    return folder / "bin"


def install(venv, target, **variables):
    log = run(venv / "pip", "install", "-v", target, cwd=venv, **{**CPU_ONLY, **variables})
    assert "Collecting torch" not in log.stdout + log.stderr


def test_from_git(source, venv):
    need_tool("git")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=source)
    install(venv, f"git+file://{source}")
    diagnosis = run(venv / "pyhookext", "doctor", cwd=venv).stdout
    assert f"cpu        {hx.backend()} (" in diagnosis
    assert "no kernels, because PYHOOKEXT_CUDA=0" in diagnosis

    shadowed = run(venv / "python", "-m", "pyhookext", "doctor", cwd=source, status=1)
    assert "imported the source folder" in shadowed.stdout


def test_sdist_to_wheel(source, venv):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source, **CPU_ONLY)
    (wheel,) = (source / "dist").glob("*.whl")
    install(venv, wheel)
    program = "import pyhookext as hx, importlib.resources as r; print(hx.backend(), hx.__file__,"
    program += "(r.files(hx) / 'py.typed').is_file())"
    backend, location, typed = run(venv / "python", "-c", program, cwd=venv).stdout.split()
    assert (backend, typed) == (hx.backend(), "True")
    assert Path(location).is_relative_to(venv.parent)


def test_without_a_compiler_it_installs_and_says_why_it_is_slow(source, venv):
    install(venv, source, CXX="no-such-compiler")
    program = "import torch, pyhookext as hx; print(hx.stats(torch.arange(5)).mean)"
    done = run(venv / "python", "-c", program, cwd=venv)
    assert done.stdout.strip() == "2.0"
    assert "without its compiled module" in done.stderr


def test_torch_is_requested_only_where_there_is_none(tmp_path):
    python("-m", "venv", "--without-pip", tmp_path / "empty")
    tools, installed = tmp_path / "tools", Path(sysconfig.get_path("purelib"))
    for each in (*installed.glob("setuptools*"), installed / "_distutils_hack"):
        shutil.copytree(each, tools / each.name)
    program = "import backend; print(backend.get_requires_for_build_wheel())"
    path = f"{ROOT / 'build_support'}:{tools}"
    project = tmp_path / "project"
    project.mkdir()
    (project / "setup.py").write_text("import setuptools; setuptools.setup(name='x')")
    for interpreter, wanted in ((tmp_path / "empty/bin/python", True), (sys.executable, False)):
        answer = run(interpreter, "-c", program, cwd=project, PYTHONPATH=path).stdout
        assert ("torch" in answer.splitlines()[-1]) == wanted
