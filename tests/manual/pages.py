"""Finds the manual's pages, and the blocks and links in them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCED = re.compile(
    r"^(?P<marker> *<!-- not run: \S.* -->\n+)? *```(?P<language>\w*).*\n(?P<text>(?:.*\n)*?) *```$", re.MULTILINE
)
_RUNNABLE = ("python", "sh", "console")
_OTHER_NAMES = {"py": "python", "bash": "sh", "shell": "sh"}


class Block(NamedTuple):
    language: str
    text: str
    #: Of its first line, in the page.
    line: int

    @property
    def file(self):
        """The name in a first line such as ``# exp.py``."""
        found = re.match(r"(?:#|//) (\w[\w/]*\.\w+)\n", self.text)
        return found and found[1]


def examples(page):
    """The blocks that are to be run or saved."""
    text, blocks = page.read_text(), []
    for found in _FENCED.finditer(text):
        language, line = found["language"], text.count("\n", 0, found.start("text")) + 1
        block = Block(_OTHER_NAMES.get(language, language), textwrap.dedent(found["text"]), line)
        if not found["marker"] and (block.language in _RUNNABLE or block.file):
            blocks.append(block)
    return blocks


def _prose(page):
    return _FENCED.sub("", page.read_text())


def _anchors(page):
    """As GitHub makes them: a heading that comes again gets a number."""
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    names = [re.sub(r"]\(.*?\)|[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    return {f"{name}-{count}" if (count := names[:n].count(name)) else name for n, name in enumerate(names)}


def links(page):
    """The relative ones."""
    return re.findall(r"]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", _prose(page)))


def broken_links(page):
    def resolves(link):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or target.suffix != ".md" or anchor in _anchors(target))

    return [link for link in links(page) if not resolves(link)]
