"""`pyhookext convert`: any checkpoint's weights as a clean CPU file."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyhookext.checkpoints.errors import ChoiceError
from pyhookext.checkpoints.formats.destination import Destination
from pyhookext.checkpoints.matching.candidates import Candidates, key_text
from pyhookext.checkpoints.matching.keys import renamed_state
from pyhookext.checkpoints.portable import PortableCopier
from pyhookext.checkpoints.saving import write
from pyhookext.checkpoints.sharing import is_plain
from pyhookext.devices.sizes import byte_text, bytes_of
from pyhookext.errors import InvalidValueError
from pyhookext.files import FileError
from pyhookext.text import counted, listed, printable
from pyhookext.torch_internals.serialization import METADATA

HELP = "write a checkpoint's weights as a clean CPU file"
_DTYPES = {
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("float64", "fp64", "double"), torch.float64),
}
_LONG_WORK_BYTES = 2**25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="a checkpoint, shard index or folder")
    parser.add_argument("output", metavar="OUT", help="a .pt or .safetensors file")
    parser.add_argument("--key", help="which weights to take, where the file has several")
    parser.add_argument(
        "--dtype",
        choices=_DTYPES,
        metavar="DTYPE",
        help="cast floating-point tensors to float16, bfloat16, float32 or float64",
    )
    parser.add_argument("--keep-wrappers", action="store_true", help="leave the keys as they are")
    parser.add_argument("--force", action="store_true", help="overwrite OUT if it exists")


def run(arguments: argparse.Namespace) -> int:
    path, key, force = Path(os.path.expanduser(arguments.output)), arguments.key, arguments.force
    _refuse_overwriting(path, force)
    candidates = Candidates.read(arguments.input, Destination(mmap=True), arguments.keep_wrappers)
    weights = candidates.choose(key)
    others = candidates.alternatives(weights)
    if key is None and (
        equals := [other.key for other in others if other.preference == weights.preference]
    ):
        raise ChoiceError(
            f"Expected one set of weights, but found {listed([weights.key, *equals])}. "
            "Choose one with --key."
        )
    portable, copies = PortableCopier(dtype=_DTYPES.get(arguments.dtype)), {}
    sizes = {k: bytes_of(v) if isinstance(v, Tensor) else 0 for k, v in weights.state.items()}
    with _progress(sum(sizes.values())) as update:
        for name, value in weights.state.items():
            copies[name] = portable(value, name)
            _refuse_overflow(name, value, copies[name])
            update(advance=sizes[name])
        state = renamed_state(copies, portable(weights.metadata, METADATA), weights.names)
        _refuse_overwriting(path, force)
        update(writing=True)
        write(path, state, {})

    where = f" from {weights.key!r}" if weights.key else ""
    lines = [
        f"Wrote {counted(len(state), 'key')}{where} to {path} ({byte_text(path.stat().st_size)})."
    ]
    if others:
        lines.append(
            f"Other weights, which --key selects: {listed([each.key for each in others])}."
        )
    if rest := candidates.rest(weights, *others):
        lines.append(f"Left out: {listed([key_text((name,)) for name in rest])}.")
    if assumed := weights.assumed_wrappers():
        lines.append(
            f"Took {listed(assumed, 3)} for wrappers. --keep-wrappers keeps real children."
        )
    print("\n".join(map(printable, lines)))
    return 0


def _refuse_overwriting(path: Path, force: bool) -> None:
    if path.is_dir():
        raise FileError(f"{path} is a folder. Name a '.pt' or '.safetensors' file to write.")
    if os.path.lexists(path) and not force:
        raise FileError(f"{path} exists. Pass --force to overwrite it.")


def _refuse_overflow(name: str, old: Any, new: Any) -> None:
    if not is_plain(old) or old.dtype == new.dtype or not old.numel():
        return
    largest = torch.finfo(new.dtype).max
    if largest < torch.finfo(old.dtype).max and (new.isinf() & old.isfinite()).any():
        raise InvalidValueError(
            f"{name!r} has values past {largest:g}, which {new.dtype} would turn into infinity. "
            "Choose a dtype with more range, such as bfloat16."
        )


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, if the work is long. The libraries that write tell no progress."""
    if total < _LONG_WORK_BYTES or not sys.stderr.isatty():
        yield lambda **_: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Converting", total=total)

        def update(advance: int = 0, writing: bool = False) -> None:
            progress.advance(task, advance)
            if writing:
                progress.add_task("Writing", total=None)

        yield update
