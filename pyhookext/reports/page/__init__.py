"""A report as one web page that loads nothing. page.js draws it from the data inside it."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib import resources
from string import Template

from pyhookext.record.record import Record
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.page.data import page_data


def render(record: Record, findings: Sequence[Finding]) -> str:
    data = json.dumps(page_data(record, findings), allow_nan=False, separators=(",", ":"))
    style, script = _asset("page.css"), _asset("charts.js") + _asset("page.js")
    return Template(_asset("page.html")).substitute(
        style=style,
        script=script,
        # The browser runs this script alone, whatever a layer's name holds.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", no name can end the element that holds the data.
        data=data.replace("<", "\\u003c"),
    )


def framed(record: Record, findings: Sequence[Finding]) -> str:
    """For a notebook. The frame keeps the page's styles and script apart from the notebook's."""
    return (
        '<iframe title="pyhookext report" sandbox="allow-scripts" '
        'style="width:100%;height:760px;border:0;resize:vertical" '
        f'srcdoc="{html.escape(render(record, findings))}"></iframe>'
    )


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")
