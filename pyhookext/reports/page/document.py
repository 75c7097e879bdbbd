"""Puts markup, styles, scripts and data together as one file that loads nothing."""

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template
from typing import Any


def document(title: str, body: str, style: str, script: str, data: Any) -> str:
    """`style` follows base.css. `script` follows charts.js, and finds the data in `#data`."""
    script = asset("charts.js") + script
    text = json.dumps(data, allow_nan=False, separators=(",", ":"))
    return Template(asset("document.html")).substitute(
        title=html.escape(title),
        body=body,
        style=asset("base.css") + style,
        script=script,
        # The browser runs this script alone, whatever a layer's name holds.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", no name can end the element that holds the data.
        data=text.replace("<", "\\u003c"),
    )


def in_frame(page: str) -> str:
    """For a notebook. The frame keeps the page's styles and script apart from the notebook's."""
    return (
        '<iframe title="pyhookext" sandbox="allow-scripts" '
        'style="width:100%;height:760px;border:0;resize:vertical" '
        f'srcdoc="{html.escape(page)}"></iframe>'
    )


def asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
