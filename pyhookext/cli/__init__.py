"""The command line. Each command is a module with `HELP`, `add_arguments` and `run`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import pyhookext
from pyhookext.cli import run
from pyhookext.errors import Error
from pyhookext.text import printable

_COMMANDS = ("run", "show", "doctor", "inspect", "convert")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}. See '{self.prog} --help'.\n")


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="pyhookext", description="See inside PyTorch models.")
    parser.add_argument("--version", action="version", version=pyhookext.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    # Only the chosen one is imported, since the others would load torch before a script is run.
    for name in argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS:
        command = import_module(f"{__name__}.{name}")
        subparser = subparsers.add_parser(name, help=command.HELP)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    program: Sequence[str] = ()
    if argv and argv[0] == "run":
        options, program = run.split(argv[1:])
        argv = ["run", *options]
    arguments = _parser(argv).parse_args(argv, argparse.Namespace(program=program))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        print(f"pyhookext: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
