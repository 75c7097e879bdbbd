"""A report as one web page that loads nothing. The scripts draw it from the data inside it."""

from collections.abc import Sequence

from pyhookext.record.record import Record
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.page.data import page_data
from pyhookext.reports.page.document import asset, document, in_frame

_SCRIPTS = ("data.js", "timeline.js", "layers.js", "table.js", "detail.js", "page.js")


def render(
    record: Record,
    findings: Sequence[Finding],
    other: Record | None = None,
    labels: tuple[str, str] = ("this run", "the other run"),
    note: str = "",
) -> str:
    """`other` is drawn over `record`. `labels` name the two, and `note` heads the page."""
    data = {**page_data(record, findings, other), "labels": labels, "note": note}
    script = "".join(map(asset, _SCRIPTS))
    return document("pyhookext report", asset("page.html"), asset("page.css"), script, data)


def framed(record: Record, findings: Sequence[Finding]) -> str:
    return in_frame(render(record, findings))
