"""A step that went wrong, and what is known of its cause."""

import os
import textwrap
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeAlias

import torch

from pyhookext.errors import UnsupportedError
from pyhookext.files import file_errors, replacing
from pyhookext.record.record import Record, RunEvent
from pyhookext.text import printable

Kind: TypeAlias = Literal["nonfinite", "spike"]
Phase: TypeAlias = Literal["input", "weights", "forward", "loss", "backward", "update"]

TOPIC = "incident"
FILE_FORMAT, FILE_VERSION = "pyhookext.incident", 1
_SAMPLES_SHOWN = 12


@dataclass(frozen=True)
class Incident:
    """`print(incident)` tells what happened and where. What is not known is None or empty."""

    kind: Kind
    step: int | None
    # The first line of the printed incident.
    summary: str = field(default="", repr=False)
    phase: Phase | None = None
    name: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    # The text of that line.
    source: str = field(default="", repr=False)
    samples: tuple[int, ...] = ()
    batch_size: int | None = field(default=None, repr=False)
    # Where the step had several passes, which of them, counted from 0.
    micro_batch: int | None = field(default=None, repr=False)
    # Where the run has several processes, the one that saw it.
    rank: int | None = field(default=None, repr=False)
    chain: tuple[str, ...] = field(default=(), repr=False)
    hint: str = field(default="", repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    # Whether the update was held back.
    skipped: bool = field(default=False, repr=False)
    # These two stay in the process that saw the step.
    inputs: Any = field(default=None, repr=False, compare=False)
    _replay: dict[str, Any] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        lines, held_back = [], " The step was not applied." * self.skipped
        if self.file is not None:
            lines += [f'File "{self.file}", line {self.line}', f"  {self.source}".rstrip()]
        if where := self._place_in_the_data():
            lines.append(where)
        if self.chain:
            lines += ["From the cause to the symptom:", *(f"  {each}" for each in self.chain)]
        notes = [f"Hint: {self.hint}"] * bool(self.hint) + [f"Note: {x}" for x in self.notes]
        for note in notes:
            lines += textwrap.wrap(
                printable(note), 98, subsequent_indent="  ", break_long_words=False,
                break_on_hyphens=False,
            )  # fmt: skip
        return "\n  ".join(map(printable, [self.summary + held_back, *filter(None, lines)]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the batch and the random state, for `torch.load(path, weights_only=True)`."""
        if self._replay is None:
            raise UnsupportedError(
                "Expected an incident that holds its batch, but this one does not. Watch with "
                "explain=True, and save one of the first of `mon.incidents`, or the `incident` of "
                "the error."
            )
        contents = {"format": FILE_FORMAT, "version": FILE_VERSION, "incident": self.details()}
        with file_errors("write", path), replacing(path) as partial, partial.open("wb") as file:
            torch.save({**contents, **self._replay}, file)

    def noting(self, *notes: str) -> "Incident":
        return replace(self, notes=(*self.notes, *notes))

    def details(self) -> dict[str, Any]:
        """All but the tensors, as JSON can hold it."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        return {key: list(x) if isinstance(x, tuple) else x for key, x in values.items()}

    def _place_in_the_data(self) -> str:
        count, size = len(self.samples), self.batch_size
        parts = []
        if count > 1 and count == size:
            parts.append(f"all {size:,} samples")
        elif count:
            more = f" and {count - _SAMPLES_SHOWN:,} more" if count > _SAMPLES_SHOWN else ""
            shown = ", ".join(map(str, self.samples[:_SAMPLES_SHOWN]))
            parts.append(f"sample{'s' * (count > 1)} {shown}{more}{f' of {size:,}' * bool(size)}")
        if self.micro_batch is not None:
            parts.append(f"micro-batch {self.micro_batch}")
        if self.rank is not None:
            parts.append(f"rank {self.rank}")
        return f"In {', in '.join(parts)}" if parts else ""


def as_event(incident: Incident) -> RunEvent:
    return RunEvent(incident.step or 0, TOPIC, incident.details())


def incidents_of(record: Record) -> tuple[Incident, ...]:
    """Oldest first. Where some ranks found the cause of a step's fault, the others are left out."""
    found = [_from_details(each.details) for each in record.events if each.topic == TOPIC]
    placed = {(each.step, each.kind) for each in found if each.phase}
    return tuple(x for x in found if x.phase or x.rank is None or (x.step, x.kind) not in placed)


def _from_details(details: dict[str, Any]) -> Incident:
    known = {each.name for each in fields(Incident) if each.compare}
    given: dict[str, Any] = {"kind": "nonfinite", "step": None}
    given |= {key: tuple(x) if isinstance(x, list) else x for key, x in details.items()}
    return Incident(**{key: given[key] for key in known & given.keys()})
