"""How ``tilewright run`` reports a card's accuracy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright.cli.terminal import show_json, show_table
from tilewright.runtime.arrays import Array

if TYPE_CHECKING:
    from tilewright.targets.tenstorrent.accuracy import OpError

LEAST_PCC = 0.99
_WORST_SHOWN = 10


def card_agreement(results: Sequence[Array], expected: Sequence[Array]) -> dict[str, Any]:
    from tilewright.targets.tenstorrent.accuracy import correlation

    pcc = min(map(correlation, results, expected), default=1.0)
    return {"pcc": pcc, "agrees": pcc >= LEAST_PCC}


def show_op_errors(errors: "Sequence[OpError]", as_json: bool) -> None:
    worst = sorted(errors, key=lambda each: -each.alone)[:_WORST_SHOWN]
    if as_json:
        show_json({"ops": [each._asdict() for each in errors], "worst": [each._asdict() for each in worst]})
        return
    if not errors:
        print("no op computes on the card")
        return
    for heading, ops in ("every op, in order", errors), ("the worst alone", worst):
        rows = [[each.path, each.op, f"{each.alone:.2e}", f"{each.accumulated:.2e}", f"{each.pcc:.5f}"] for each in ops]
        show_table([heading, "op", "alone", "accumulated", "PCC"], rows)
        print()
    print(f"worst: {worst[0].op} at {worst[0].path or 'the top level'}, which alone is off by {worst[0].alone:.2%}")
