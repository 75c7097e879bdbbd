"""The command line."""

import argparse
import sys
from collections.abc import Sequence

import pyhookext
from pyhookext.doctor import diagnose
from pyhookext.errors import Error
from pyhookext.text import printable


def _doctor(arguments: argparse.Namespace) -> int:
    lines, healthy = diagnose()
    for label, text in lines:
        print(f"{label:<10} {text}")
    return 0 if healthy else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pyhookext", description="See inside PyTorch models.")
    parser.add_argument("--version", action="version", version=pyhookext.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    doctor = commands.add_parser("doctor", help="show what was built and what each device gets")
    doctor.set_defaults(run=_doctor)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except Error as error:
        print(f"pyhookext: {printable(str(error))}", file=sys.stderr)
        return 1
    return status
