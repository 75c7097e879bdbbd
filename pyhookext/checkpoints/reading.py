"""`read_checkpoint`: what a file holds, without a model."""

import dataclasses
from collections import OrderedDict
from typing import Any

from pyhookext.checkpoints.formats.contents import Contents, Destination, MapLocation
from pyhookext.checkpoints.formats.single import blaming
from pyhookext.checkpoints.formats.sources import Source, read_source, source_name
from pyhookext.checkpoints.keys import renamed_state
from pyhookext.checkpoints.weights import Key, Survey, key_text
from pyhookext.text import counted, listed


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Checkpoint:
    # The weights, without wrapper segments.
    state_dict: "OrderedDict[str, Any]"
    # Where in the file they are, dotted; "" is the top.
    key: str
    # The keys of the other sets of weights.
    candidates: list[str]
    # The device tags in the file.
    devices: list[str]
    # All the rest.
    extras: dict[Any, Any]
    format: str

    def __repr__(self) -> str:
        parts = [
            counted(len(self.state_dict), "key") + (f" under {self.key!r}" if self.key else "")
        ]
        if self.devices:
            parts.append(f"saved on {listed(self.devices)}")
        if self.candidates:
            parts.append(f"other weights under {listed(self.candidates)}")
        if self.extras:
            parts.append(f"extras {listed([key_text((key,)) for key in self.extras])}")
        return f"<Checkpoint ({self.format}): {'; '.join(parts)}>"


def read_checkpoint(
    path: Source, *, key: Key = None, map_location: MapLocation = "cpu", mmap: bool = False
) -> Checkpoint:
    """Open a checkpoint of any kind. No code from it runs, and nothing that it names is imported.

        ckpt = hx.read_checkpoint("model_best.pth.tar")
        ckpt.state_dict, ckpt.extras["epoch"]

    `key` picks one of several sets of weights. `map_location` is `torch.load`'s, except that
    `"cuda"` in a dict matches every index. With `mmap`, tensors on the CPU are views of the file,
    which must then not be overwritten while they live.
    """
    destination = Destination(map_location, mmap=mmap)
    contents, survey = open_source(path, destination)
    weights = survey.choose(key)
    return Checkpoint(
        state_dict=renamed_state(weights.state, weights.metadata, weights.names),
        key=weights.key,
        candidates=[other.key for other in survey.alternatives(weights)],
        devices=sorted(destination.tags),
        extras={**survey.rest(weights), **contents.extras},
        format=contents.format,
    )


def open_source(source: Source, destination: Destination) -> tuple[Contents, Survey]:
    contents = read_source(source, destination)
    with blaming(source_name(source)):
        return contents, Survey(contents.root)
