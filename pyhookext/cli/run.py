"""`pyhookext run`: becomes the Python that runs the script. It must not import torch."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from pyhookext.errors import InvalidValueError, UnsupportedError
from pyhookext.log.folder import logs_inside, next_writer
from pyhookext.runner.options import Options

HELP = "run an unedited script, and watch the models that it trains"

# Those of `watch`, which cannot be imported without torch.
_ATS = (
    *("input", "output", "grad_input", "grad_output"),
    *("param", "param_grad", "param_grad_unclipped", "param_update"),
)
_POLICIES = ("record", "warn", "raise", "skip")
_LISTS = ("--layers", "--at")
_SWITCHES = ("--no-explain", "--help", "-h")
_RUNS = "pyhookext-runs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]"
    parser.allow_abbrev = False
    add = parser.add_argument
    add("--out", metavar="DIR", help=f"the folder of the log and the page (a new one in {_RUNS})")
    add("--every", type=_from(1), default=50, metavar="N", help="record one step in N (50)")
    add("--layers", nargs="+", action="extend", metavar="NAME", help="names, globs or classes")
    add("--at", nargs="+", action="extend", type=_ats, help=", ".join(_ATS))
    for flag, cause in ("--on-nonfinite", "NaN or infinity"), ("--on-spike", "a spike"):
        add(flag, choices=_POLICIES, default="warn", help=f"what to do about {cause} (warn)")
    add("--no-explain", action="store_true", help="keep no batch, and replay no incident")
    add("--first-step", type=_from(0), metavar="N", help="where a resumed script goes on")


def split(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Our options, and what Python gets. Argparse would take the script's flags for ours."""
    place, in_list = 0, False
    while place < len(words) and not (word := words[place]).startswith(("-m", "-c")):
        if word == "--":
            return words[:place], words[place + 1 :]
        if word.startswith("-"):
            in_list = word in _LISTS
            place += 1 if "=" in word or word in _SWITCHES else 2
        elif in_list and not (word.endswith(".py") or _is_program(Path(word))):
            place += 1
        else:
            break
    return words[:place], words[place:]


def run(arguments: argparse.Namespace) -> int:
    program = list(arguments.program)
    if not program or program == ["-m"]:
        raise InvalidValueError("Expected a script or -m MODULE, as in: pyhookext run train.py")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UnsupportedError(
            "Python was started with -E, -I or -S, which keep pyhookext out of the script. Use "
            "`python -m pyhookext run` without them."
        )
    options = Options(
        out=os.path.abspath(os.path.expanduser(arguments.out or _new_folder(program))),
        out_is_default=not arguments.out,
        every=arguments.every,
        first_step=arguments.first_step,
        layers=arguments.layers and [x for each in arguments.layers for x in each.split(",")],
        at=arguments.at and [x for each in arguments.at for x in each],
        on_nonfinite=arguments.on_nonfinite,
        on_spike=arguments.on_spike,
        explain=not arguments.no_explain,
    )
    if arguments.out:
        _check_folder(Path(options.out))
    # Python has its own words and status for a missing script.
    missing = not (program[0].startswith("-") or os.path.exists(program[0]))
    environment = os.environ if missing else options.added_to(os.environ)
    os.execve(sys.executable, [sys.executable, *_python_flags(), *program], environment)


def _check_folder(folder: Path) -> None:
    """Now, and not once the script has loaded its data."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InvalidValueError(f"Expected --out to be a folder to write in, but {folder} is none.")
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    place = (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() else (0, 1)
    for each in logs_inside(folder) or [folder]:
        next_writer(each, *place)


def _python_flags() -> list[str]:
    """Those that multiprocessing passes on, and the -u that torchrun adds."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [*flags, "-u"] if getattr(sys.stdout, "write_through", False) else flags


def _new_folder(program: Sequence[str]) -> Path:
    names = {"-m": "".join(program[1:2]), "-c": "command"}
    name = names.get(program[0]) or Path(program[0].removeprefix("-m")).absolute().stem
    return Path(_RUNS, f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")


def _is_program(path: Path) -> bool:
    return path.is_file() or (path / "__main__.py").is_file()


def _from(least: int) -> Callable[[str], int]:
    def number(word: str) -> int:
        if not word.isdecimal() or not least <= int(word) < 2**62:
            message = f"expected a whole number from {least}, but found {word!r}"
            raise argparse.ArgumentTypeError(message)
        return int(word)

    return number


def _ats(word: str) -> list[str]:
    if unknown := [each for each in word.split(",") if each not in _ATS]:
        raise argparse.ArgumentTypeError(f"expected {', '.join(_ATS)}, but found {unknown[0]!r}")
    return word.split(",")
