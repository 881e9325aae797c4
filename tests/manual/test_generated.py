"""What the manual quotes from the compiler is what the compiler gives."""

import re

import pytest
from manual.tables import DOCS, current_pages

ARCHITECTURE = (DOCS / "architecture.md").read_text()


def test_the_tables_are_current():
    for path, text in current_pages().items():
        assert path.read_text() == text, "run python tests/manual/tables.py"


def is_excerpt(excerpt, text):
    pieces = (piece.strip() for piece in re.split("[…\n]", excerpt))
    return re.search(".*?".join(f"(?>{re.escape(piece)})" for piece in pieces if piece), text, re.DOTALL) is not None


@pytest.fixture(scope="module")
def programs():
    exec(re.search(r"```python\n(.*?)```", ARCHITECTURE, re.DOTALL)[1], names := {})
    return names


@pytest.mark.parametrize(
    ("call", "excerpt"),
    re.findall(r"<!-- (\w+\.ir\(.*?\)) -->\n```\w+\n(.*?)```", ARCHITECTURE, re.DOTALL),
    ids=lambda text: text[:22],
)
def test_the_architecture_quotes_real_ir(call, excerpt, programs):
    assert is_excerpt(excerpt, text := eval(call, programs))
    assert not is_excerpt(f"{excerpt}x", text.replace("x", "y"))
