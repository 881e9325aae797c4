"""Which target a command is for, given its flags and its SOURCE."""

from collections.abc import Mapping
from typing import Any

from tilewright.api.sources import existing
from tilewright.cli.flags import require_target
from tilewright.runtime import saved
from tilewright.targets import target_for


def _stored_options(name: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a saved program count unless the flags give a target."""
    return saved.load(existing(name)).options if "target" not in keywords and name.lower().endswith(".tw") else {}


def target_of(name: str, keywords: Mapping[str, Any]) -> Any:
    return {"target": "cpu", **_stored_options(name, keywords), **keywords}["target"]


def with_a_reporting_target(name: str, keywords: dict[str, Any], purpose: str) -> dict[str, Any]:
    """With no target, a file that was saved for such a one keeps its options, and anything else is for an n150."""
    if target_for((stored := _stored_options(name, keywords)).get("target", "cpu")).has_reports:
        return stored | {"device": None} | keywords
    require_target(keywords.get("target", "n150"), "has_reports", purpose)
    return {"target": "n150"} | keywords
