"""`read_checkpoint`: what a file holds, without a model."""

import copy
import dataclasses
from collections import OrderedDict
from typing import Any

from pyhookext.checkpoints.formats.destination import MARK, Destination, MapLocation
from pyhookext.checkpoints.formats.sources import Source
from pyhookext.checkpoints.matching.candidates import Candidates, Key, key_text
from pyhookext.checkpoints.matching.keys import renamed_state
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
    # The paths at which `module` was taken for a wrapper, though it could be a real child.
    assumed_wrappers: list[str]
    _mark: dict[str, Any] | None

    def _as_dict(self) -> dict[Any, Any]:
        state = copy.copy(self.state_dict)
        vars(state).update({MARK: self._mark} if self._mark else {})
        return {**self.extras, self.key or "state_dict": state}

    def __repr__(self) -> str:
        parts = [
            counted(len(self.state_dict), "key") + (f" under {self.key!r}" if self.key else "")
        ]
        if self.devices:
            parts.append(f"saved on {listed(self.devices)}")
        if self.candidates:
            parts.append(f"other weights under {listed(self.candidates)}")
        if self.assumed_wrappers:
            parts.append(
                f"took {listed(self.assumed_wrappers, 3)} for wrappers (see keep_wrappers)"
            )
        if self.extras:
            parts.append(f"extras {listed([key_text((key,)) for key in self.extras])}")
        return f"<Checkpoint ({self.format}): {'; '.join(parts)}>"


def read_checkpoint(
    path: Source,
    *,
    key: Key = None,
    map_location: MapLocation = "cpu",
    mmap: bool = False,
    keep_wrappers: bool = False,
) -> Checkpoint:
    """Open a checkpoint of any kind. No code from it runs, and nothing that it names is imported.

        ckpt = hx.read_checkpoint("model_best.pth.tar")
        ckpt.state_dict, ckpt.extras["epoch"]

    `key` picks one of several sets of weights. `map_location` is `torch.load`'s, except that
    `"cuda"` in a dict matches every index. With `mmap`, tensors on the CPU are views of the file,
    which must then not be overwritten while they live. `keep_wrappers` leaves the keys as they are.
    """
    destination = Destination(map_location, mmap=mmap)
    candidates = Candidates.read(path, destination, keep_wrappers)
    weights = candidates.choose(key)
    return Checkpoint(
        state_dict=renamed_state(weights.state, weights.metadata, weights.names),
        key=weights.key,
        candidates=[other.key for other in candidates.alternatives(weights)],
        devices=sorted(destination.tags),
        extras=candidates.rest(weights),
        format=candidates.raw.format,
        assumed_wrappers=weights.assumed_wrappers(),
        _mark=weights.mark,
    )
