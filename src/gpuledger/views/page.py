"""The web page as one file, which loads nothing from elsewhere."""

import base64
import hashlib
import json
from importlib.resources import files

from gpuledger.views.fleet import Fleet

_HTML, _STYLE, _SCRIPT = (
    (files(__package__) / "web" / f"page.{end}").read_text("utf-8") for end in ("html", "css", "js")
)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


# Only our own style and script may run, whatever a name or label from the cluster holds.
POLICY = (
    f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}; connect-src 'self'; img-src data:"
)


def page(fleet: Fleet | None) -> str:
    """With no data in it, the page fetches its own, again and again."""
    # In ASCII, so that it survives any locale, and with no `<` that could end the script element.
    data = json.dumps(fleet and fleet.to_data(), separators=(",", ":")).replace("<", "\\u003c")
    text = _HTML.replace("{policy}", POLICY).replace("{style}", _STYLE).replace("{script}", _SCRIPT)
    return text.replace("{data}", data, 1)
