"""The command line."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

import pyhookext
from pyhookext.checkpoints.converting import convert
from pyhookext.checkpoints.inspecting import as_text, describe
from pyhookext.doctor import diagnose
from pyhookext.errors import Error
from pyhookext.text import printable

_DTYPES = {
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("float64", "fp64", "double"), torch.float64),
}
_KEY_HELP = "which weights to take, where the file has several"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}. See '{self.prog} --help'.\n")


def _doctor(arguments: argparse.Namespace) -> int:
    lines, healthy = diagnose()
    for label, text in lines:
        print(f"{label:<10} {text}")
    return 0 if healthy else 1


def _inspect(arguments: argparse.Namespace) -> int:
    facts = describe(arguments.file, arguments.key)
    print(json.dumps(facts, indent=2) if arguments.json else as_text(facts))
    return 0


def _convert(arguments: argparse.Namespace) -> int:
    output, dtype = Path(os.path.expanduser(arguments.output)), _DTYPES.get(arguments.dtype)
    for line in convert(arguments.input, output, arguments.key, dtype, arguments.force):
        print(printable(line))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pyhookext", description="See inside PyTorch models.")
    parser.add_argument("--version", action="version", version=pyhookext.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    doctor = commands.add_parser("doctor", help="show what was built and what each device gets")
    doctor.set_defaults(run=_doctor)

    inspect = commands.add_parser("inspect", help="show what a checkpoint holds")
    inspect.add_argument("file", metavar="FILE", help="a checkpoint, shard index or folder")
    inspect.add_argument("--key", help=_KEY_HELP)
    inspect.add_argument("--json", action="store_true", help="print JSON, with every key's shape")
    inspect.set_defaults(run=_inspect)

    convert = commands.add_parser(
        "convert", help="write a checkpoint's weights as a clean CPU file"
    )
    convert.add_argument("input", metavar="IN", help="a checkpoint, shard index or folder")
    convert.add_argument("output", metavar="OUT", help="a .pt or .safetensors file")
    convert.add_argument("--key", help=_KEY_HELP)
    convert.add_argument(
        "--dtype",
        choices=_DTYPES,
        metavar="DTYPE",
        help="cast floating-point tensors to float16, bfloat16, float32 or float64",
    )
    convert.add_argument("--force", action="store_true", help="overwrite OUT if it exists")
    convert.set_defaults(run=_convert)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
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
