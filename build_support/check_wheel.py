"""`make wheel-check`: the wheel in clean environments, at both ends of the supported range."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from environments import OLDEST_TORCH, ROOT, install, new_venv, run
from make_wheel import make_wheel


class End(NamedTuple):
    python: str
    torch: str
    # Which versions uv takes of the other packages that pyproject.toml names.
    resolution: str


_ENDS = {
    "oldest": End("3.10", OLDEST_TORCH, "lowest-direct"),
    "newest": End("3.13", "torch==2.14.*", "highest"),
}
_TEST_TOOLS = ("pytest", "hypothesis", "numpy", "pandas", "peft", "pillow")
# Without the package's source, which would hide the installed one.
_FOR_THE_TESTS = ("benchmarks", "build_support", "csrc", "docs", "examples", "tests")
_OPTIONAL = "accelerate, lightning, torch.utils.tensorboard, transformers.trainer, wandb"
_QUICK = "not slow and not pretrained"


def set_up(wheel: Path, end: End) -> Path:
    venv = new_venv(f"check-{end.python}", end.python)
    declared = "--resolution", end.resolution, "-r", ROOT / "pyproject.toml", end.torch
    install(venv, *declared, wheel)
    # First with the required packages alone. No compiler is on this path.
    run(venv / "pyhookext", "doctor", cwd=venv, PATH=str(venv))
    run(venv / "python", ROOT / "examples/demo.py", venv.parent / "demo.html", PATH=str(venv))
    install(venv, *declared, "--all-extras")
    # uv would replace a package that one of these finds too old.
    install(venv, "--constraints", _frozen(venv), *_TEST_TOOLS)
    # The tests of a library that does not import would be skipped.
    run(venv / "python", "-c", f"import {_OPTIONAL}", cwd=venv)
    return venv


def _frozen(venv: Path) -> Path:
    names = (each.stem for each in venv.parent.glob("lib/*/site-packages/*.dist-info"))
    (pins := venv.parent / "versions.txt").write_text(
        "\n".join(sorted(name.replace("-", "==") for name in names))
    )
    return pins


def run_tests(venv: Path, arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for folder in _FOR_THE_TESTS:
            shutil.copytree(ROOT / folder, scratch / folder)
        for file in (ROOT / "pyproject.toml", ROOT / "setup.py", *ROOT.glob("*.md")):
            shutil.copy(file, scratch)
        options = "--quiet", "--continue-on-collection-errors", "-m", _QUICK
        run(venv / "pytest", *options, *arguments, cwd=scratch, PATH=str(venv))
        if not arguments:
            # Slow, but nothing else tries these versions of the optional libraries.
            integrations = "--quiet", "-m", "slow and not pretrained", "tests/integrations"
            run(venv / "pytest", *integrations, cwd=scratch, PATH=str(venv))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--end", choices=_ENDS, help="check this one alone")
    chosen, for_pytest = parser.parse_known_args()
    outcomes = {}
    for name in [chosen.end] if chosen.end else _ENDS:
        try:
            run_tests(set_up(make_wheel(_ENDS[name].python), _ENDS[name]), for_pytest)
            outcomes[name] = "passed"
        except SystemExit as failure:
            outcomes[name] = f"FAILED ({failure})"
    for name, outcome in outcomes.items():
        print(f"Python {_ENDS[name].python} with {_ENDS[name].torch}: {outcome}")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
