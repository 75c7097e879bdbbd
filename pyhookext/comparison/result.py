"""What `compare` returns, and how it is printed and saved."""

import json
import math
import os
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.files import file_errors, replacing
from pyhookext.reports.page.document import asset, document, in_frame
from pyhookext.reports.table import label
from pyhookext.text import counted, listed, printable

FORMAT, VERSION = "pyhookext.comparison", 1
_MOST_EXPLAINED = 3


@dataclass(frozen=True)
class Row:
    """A pair of tensors. The error is relative, and arose since the pairs before it."""

    candidate: str
    reference: str
    # The candidate's module that made the tensor.
    module: str
    # "input", "output", "param_grad", "grad_output", "total_grad_input" or one module's share of
    # that, "grad_input".
    at: str
    error: float
    expected: float
    ratio: float
    wrong: bool
    candidate_dtype: str
    reference_dtype: str
    # Whose rounding `expected` is.
    precision: str
    max_difference: float
    # In the shape of the reference's tensor.
    max_index: tuple[int, ...]


@dataclass(frozen=True)
class Culprit:
    module: str
    type: str
    row: Row
    last_good: str | None
    causes: tuple[str, ...]

    def evidence(self) -> list[str]:
        row = self.row
        lines = [
            f"{row.candidate!r} is off by {_relative(row.error)} from the reference's "
            f"{row.reference!r}.",
            f"Rounding in {row.precision} explains {_relative(row.expected)}." * bool(row.expected),
            f"The last good tensor is {self.last_good!r}." * bool(self.last_good),
        ]
        return [each for each in lines if each]

    def __str__(self) -> str:
        details = (f"    {printable(each)}" for each in (*self.causes, *self.evidence()))
        return "\n".join([printable(f"  {label(self.module)} ({self.type})"), *details])


@dataclass(frozen=True, repr=False)
class Comparison:
    """The verdict on two models. `print` it, `save` it, or `assert_same()`."""

    # The names of the models' classes.
    reference: str
    candidate: str
    threshold: float
    # In the candidate's order.
    rows: tuple[Row, ...]
    # What is known of each of the `culprits`.
    faults: tuple[Culprit, ...]
    # The share of the candidate's tensors that have a counterpart, and the names of the others.
    paired: float
    unpaired: tuple[str, ...]
    # The relative difference of the results, from end to end. It decides nothing.
    output_error: float | None
    # What was not checked, or checked less sharply.
    notes: tuple[str, ...]

    @property
    def same(self) -> bool:
        """Whether they differ by rounding alone."""
        return not self.faults

    @property
    def culprits(self) -> list[str]:
        """Every module of the candidate that is wrong in its own right. The model itself is ""."""
        return [each.module for each in self.faults]

    @property
    def culprit(self) -> str | None:
        return self.faults[0].module if self.faults else None

    def assert_same(self) -> None:
        __tracebackhide__ = True
        if not self.same:
            raise AssertionError(str(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a page, or as JSON. The ending chooses."""
        if not isinstance(path, str | os.PathLike):
            raise InvalidTypeError(
                f"Expected a path such as 'diff.html', but found {type_name(path)}."
            )
        target = Path(path).expanduser()
        if target.suffix.lower() not in (".html", ".json"):
            raise InvalidValueError(
                f"Expected a path that ends in .html or .json, but found {os.fspath(path)!r}. "
                "The ending chooses the format."
            )
        is_page = target.suffix.lower() == ".html"
        text = self._page() if is_page else json.dumps(self._plain(), allow_nan=False, indent=1)
        with file_errors("write", target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as temporary:
                temporary.write_text(text + "\n", encoding="utf-8")

    def __bool__(self) -> bool:
        """`assert hx.compare(...)` must not pass for models that differ."""
        return self.same

    def __str__(self) -> str:
        parts = [printable(self._headline())]
        parts += map(str, self.faults[:_MOST_EXPLAINED])
        if others := [label(each) for each in self.culprits[_MOST_EXPLAINED:]]:
            parts.append(f"  Also wrong: {listed(others)}.")
        notes = (textwrap.fill(printable(x), 100, break_on_hyphens=False) for x in self.notes)
        return "\n".join([*parts, self._summary(), *notes])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return in_frame(self._page())

    def _headline(self) -> str:
        if self.same:
            return "Same: the candidate differs from the reference by rounding alone."
        others = len(self.faults) - 1
        more = f", and in {counted(others, 'more module')}" * bool(others)
        place = repr(self.culprit) if self.culprit else "its own forward()"
        return f"Different: the candidate first goes wrong in {place}{more}."

    def _summary(self) -> str:
        share = math.floor(100 * self.paired)
        text = f"{counted(len(self.rows), 'pair')} compared: {share}% of the candidate's tensors."
        if self.same and self.rows:
            worst = max(each.ratio for each in self.rows)
            text += (
                f" The worst error is {worst:.1f}x its rounding, of {self.threshold:g}x allowed."
            )
        if self.output_error is not None:
            text += f"\nThe outputs differ by {_relative(self.output_error)}."
        return text

    def _plain(self) -> dict[str, Any]:
        head = {"format": FORMAT, "version": VERSION, "same": self.same}
        return {**head, "culprit": self.culprit, "culprits": self.culprits, **_finite(asdict(self))}

    def _page(self) -> str:
        data = {**self._plain(), "headline": self._headline(), "summary": self._summary()}
        data["evidence"] = [" ".join(each.evidence()) for each in self.faults]
        body, style, script = (asset(f"comparison.{each}") for each in ("html", "css", "js"))
        return document(f"{self.candidate} against {self.reference}", body, style, script, data)


def _relative(error: float) -> str:
    if not math.isfinite(error):
        return "a NaN or an infinity"
    return f"{error:.1%}" if 0.001 <= error < 100 else f"{error:.2g}"


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
