"""One thing in a report that deserves a look."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from pyhookext.hooks.sites import Site
from pyhookext.text import counted

Severity: TypeAlias = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """`str(finding)` is a sentence. docs/findings.md says what `figure` is for each `kind`."""

    kind: str
    severity: Severity
    name: str
    at: str
    figure: float
    sentence: str = field(repr=False)
    # The channels that it is about, if any.
    channels: tuple[int, ...] = field(default=(), repr=False)
    # The same finding at further sites, which would drown the rest if each were listed.
    others: tuple["Finding", ...] = field(default=(), repr=False)

    # The step in which it happened or began, where that is known.
    step: int | None = field(default=None, repr=False)

    @property
    def is_advice(self) -> bool:
        """Whether it is only about a precision that the model does not run in."""
        return self.severity == "note" and self.kind.startswith(("fp8_", "fp16_"))

    def also_at(self, others: Iterable["Finding"]) -> "Finding":
        return replace(self, others=(*self.others, *others))

    def __str__(self) -> str:
        more = f" Also at {counted(len(self.others), 'other site')}." if self.others else ""
        return self.sentence + more


def found(
    kind: str,
    severity: Severity,
    site: Site,
    figure: float,
    predicate: str,
    channels: tuple[int, ...] = (),
    step: int | None = None,
) -> Finding:
    sentence = f"{subject(*site)} {predicate}"
    return Finding(kind, severity, *site, figure, sentence, channels, step=step)


def subject(name: str, at: str) -> str:
    return f"The {at} of {quoted(name)}"


def quoted(name: str) -> str:
    return repr(name) if name else "the model"
