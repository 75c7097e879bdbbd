"""Small things that several test files need."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch import nn

from pyhookext.kernels import backends

ROOT = Path(__file__).parent.parent
ALL_ATS = ("input", "output", "grad_input", "grad_output")


def forget_backend():
    backends.choose.cache_clear()
    backends.is_native.cache_clear()


def need_tool(name):
    if not shutil.which(name):
        refuse = pytest.fail if os.environ.get("PYHOOKEXT_REQUIRE_TOOLS") == "1" else pytest.skip
        refuse(f"{name} is not installed")


def need_transformers_5():
    """For a test that reaches into a model whose modules were laid out otherwise before."""
    return pytest.importorskip("transformers", minversion="5")


def run(*command, cwd=ROOT, status=0, **variables):
    """The finished process, which must have ended with `status`."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        check=False,
    )
    output = done.stdout[-4000:] + done.stderr[-4000:]
    assert done.returncode == status, f"{output}\nIt ended with status {done.returncode}."
    return done


def python(*arguments, **options):
    return run(sys.executable, *arguments, **{"PYTHONPATH": str(ROOT), **options})


def on_two_ranks(module, folder):
    """A rank that fails takes the other with it, so the errors of both are shown."""
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONFAULTHANDLER": "1",
    }
    with ThreadPoolExecutor() as pool:
        ranks = [pool.submit(python, "-m", module, folder, rank, **settings) for rank in range(2)]
    if errors := [f"Rank {n}: {x.exception()}" for n, x in enumerate(ranks) if x.exception()]:
        pytest.fail("\n".join(errors), pytrace=False)
    return folder


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def mlp():
    model = nn.Sequential()
    model.add_module("fc1", nn.Linear(8, 16))
    model.add_module("act", nn.ReLU())
    model.add_module("fc2", nn.Linear(16, 4))
    return model


class Apply(nn.Module):
    """A layer made of a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)
