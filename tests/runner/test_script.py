"""A script runs as Python runs it. Few of these import torch, which keeps them quick."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow
OURS = ("-m", "pyhookext", "run")

SURROUNDINGS = """
import atexit, os, signal, sys
atexit.register(print, "at exit")
print(sys.argv, sys.path, sys.flags, __file__, __spec__ and __spec__.name, sorted(globals()))
print(sys.modules["__main__"].__dict__ is globals(), "torch" in sys.modules, sys._getframe().f_back is None)
print(sorted(os.environ.items()), [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)])
print(sys.stdin.read(), getattr(sys, "customized", None))
sys.exit(3)
"""  # noqa: E501
WORKER = """
import multiprocessing
class Job:
    pass
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(type, [Job()]))
"""
SCRIPTS = {
    "surroundings": SURROUNDINGS.encode(),
    "worker": WORKER.encode(),
    "error": b"import subprocess\nsubprocess.run('./nothing')",
    "syntax error": b"print(",
    "interrupt": b"raise KeyboardInterrupt",
    "signal": b"import os; os.kill(os.getpid(), 15)",
    "latin-1": "# coding: latin-1\r\nprint(ascii('\xe9'))".encode("latin-1"),
    "byte order mark": "print(ascii('\xe9'))".encode("utf-8-sig"),
    "undeclared encoding": "print('\xe9')".encode("latin-1"),
}


def start(folder, *words):
    paths = os.pathsep.join([str(ROOT), str(folder / "site")])
    return subprocess.run(
        [sys.executable, *words],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths},
        input="typed",
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def assert_runs_as_python(folder, *words, flags=(), options=()):
    plain, ours = start(folder, *flags, *words), start(folder, *flags, *OURS, *options, *words)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.partition("pyhookext: ")[0] == plain.stderr
    return ours


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script(name, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_bytes(SCRIPTS[name])
    assert_runs_as_python(tmp_path, "code/train.py", "--out", "-h", "--", "", "a b")
    assert not (tmp_path / "pyhookext-runs").exists()


@pytest.mark.parametrize("program", [("-m", "package"), ("package",), ("missing.py",)])
def test_other_programs_with_pythons_flags_and_a_sitecustomize(program, tmp_path):
    for name in ("package", "site"):
        (tmp_path / name).mkdir()
    (tmp_path / "package/__main__.py").write_text(SURROUNDINGS)
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.customized = True")
    options = "--no-explain", "--layers", "fc1", "fc2"
    assert_runs_as_python(tmp_path, *program, "--every", flags=["-OO"], options=options)


def test_torch_reads_the_scripts_environment_and_workers_get_advice(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, subprocess, sys\n"
        "os.environ['TORCH_CPP_LOG_LEVEL'] = os.environ['OMP_NUM_THREADS'] = '1'\n"
        "import torch\n"
        "print(torch.get_num_threads())\n"
        "work = 'import os\\nwhile os.times().user < 0.6: sum(range(10**5))'\n"
        "subprocess.run([sys.executable, '-c', work])"
    )
    done = start(tmp_path, *OURS, "train.py")
    assert done.stdout == "1\n"
    assert "found no model to watch in the script. It made no optimizer" in done.stderr
    assert "torchrun --nproc-per-node N -m pyhookext run" in done.stderr


def test_only_the_children_that_are_ranks_are_watched(tmp_path):
    (tmp_path / "launch.py").write_text(
        "import os, subprocess, sys\n"
        "for extra in {}, {'LOCAL_RANK': '0'}, {'LOCAL_RANK': '1'}:\n"
        "    subprocess.run([sys.executable, '-c', ''], env=os.environ | extra)"
    )
    assert start(tmp_path, *OURS, "launch.py").stderr.count("It did not import torch") == 2


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ((), 1, "Expected a script or -m MODULE"),
        (("--every", "0", "train.py"), 2, "expected a whole number from 1"),
        (("--at", "outptu", "train.py"), 2, "but found 'outptu'"),
        (("--on-spike", "ignore", "train.py"), 2, "invalid choice"),
        (("--lr", "0.1", "train.py"), 2, "unrecognized arguments: --lr"),
        (("--out", ".", "train.py"), 1, "Give the log a folder of its own"),
        (("--out", "train.py", "train.py"), 1, "Expected --out to be a folder"),
    ],
)
def test_bad_options_are_refused_before_the_script_starts(words, status, message, tmp_path):
    (tmp_path / "train.py").write_text("print('started')")
    done = start(tmp_path, *OURS, *words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert message in done.stderr
