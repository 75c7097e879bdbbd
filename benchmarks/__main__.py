"""Runs the named suites, or all of them, each in a process of its own."""

import platform
import subprocess
import sys
from pathlib import Path

import torch

import pyhookext as hx

SUITES = (
    "statistics",
    "watch",
    "training",
    "guard",
    "reports",
    "findings",
    "runs",
    "run",
    "capture",
    "channels",
    "store",
    "checkpoints",
    "compare",
    "ports",
    "peers",
)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def main() -> int:
    suites = sys.argv[1:] or SUITES
    if unknown := set(suites) - set(SUITES):
        sys.exit(f"No suite named {', '.join(unknown)}. There are: {', '.join(SUITES)}.")
    print(
        f"{processor()}, {torch.get_num_threads()} threads, {hx.backend()}, "
        f"torch {torch.__version__}",
        flush=True,
    )
    commands = ([sys.executable, "-m", f"benchmarks.{suite}"] for suite in suites)
    return max(subprocess.run(command, check=False).returncode for command in commands)


sys.exit(main())
