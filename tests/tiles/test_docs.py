"""The manual's tables of calls and hazards are complete."""

import re

from tiles import call_table

from tilewright.kernels.sim.hazards import Hazard

DOCS = call_table.PAGE.parent


def test_the_tables_are_current():
    assert call_table.PAGE.read_text() == call_table.current_page(), "run python tests/tiles/call_table.py"
    assert [
        each for each in Hazard if not re.search(rf"[|,] {each}( \||,)", (DOCS / "kernel-simulator.md").read_text())
    ] == []
