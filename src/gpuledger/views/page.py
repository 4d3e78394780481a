"""The web page as one file, which loads nothing from elsewhere."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

_FOLDER = files(__package__) / "web"
# In the order in which they need each other. They share one scope.
_SCRIPTS = ("dom", "address", "search", "data", "parts", "map", "fleet", "teams", "backlog", "findings", "ask", "app")
_HTML, _STYLE = ((_FOLDER / name).read_text("utf-8") for name in ("page.html", "page.css"))
_SCRIPT = '"use strict";\n' + "\n".join((_FOLDER / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


# Only our own style and script may run, whatever a name or label from the cluster holds.
POLICY = (
    f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}; connect-src 'self'; "
    "img-src data:; form-action 'none'; base-uri 'none'"
)


def page(saved: Mapping[str, Mapping[str, Any]] | None) -> str:
    """By cluster, `saved` has its `fleet` and `backlog`, or an `error`. With none, the page fetches its own data."""
    # In ASCII, so that it survives any locale, and with no `<` that could end the script element.
    data = json.dumps(saved and list(saved.items()), separators=(",", ":")).replace("<", "\\u003c")
    head, _, tail = _HTML.partition("{data}")
    return head.replace("{policy}", POLICY).replace("{style}", _STYLE) + data + tail.replace("{script}", _SCRIPT)
