"""What a program for a card will do: where its ops run, what L1 holds, and how long it is estimated to take."""

import copy
import html
import json
import re
from importlib import resources
from typing import Any

from tilewright.runtime.places import without_folders
from tilewright.targets.tenstorrent.report.text import as_text


class Report:
    """Made by `Program.report`. Printing it gives a summary, and a notebook shows its page."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    def to_json(self) -> dict[str, Any]:
        """All of it, as dicts, lists, strings and numbers."""
        return copy.deepcopy(self._facts)

    def to_html(self) -> str:
        """One page that needs no network."""
        folder = resources.files(__name__)
        parts = {name: (folder / f"page.{name}").read_text(encoding="utf-8") for name in ("css", "js")}
        # No name can end the element that holds the data, and the script shows each as text.
        parts["json"] = without_folders(json.dumps(self._facts, separators=(",", ":"))).replace("<", "\\u003c")
        page = (folder / "page.html").read_text("utf-8")
        return re.sub(r"/\* (css|js|json) \*/", lambda found: parts[found[1]], page)

    def __str__(self) -> str:
        return as_text(self._facts)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        page, style = html.escape(self.to_html()), "width: 100%; height: 900px; border: 0"
        return f'<iframe sandbox="allow-scripts" srcdoc="{page}" style="{style}"></iframe>'
