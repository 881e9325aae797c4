"""``tilewright check``."""

from collections import Counter
from typing import Annotated, Any

import typer

from tilewright.api.program import Program
from tilewright.cli import flags
from tilewright.cli.sources import for_a_card, open_generator, open_source
from tilewright.cli.terminal import show_json, step

_REASONS_SHOWN = 12


def placement(program: Program) -> tuple[dict[str, Any], str]:
    """Where a card's program runs its ops, for scripts and in words."""
    from tilewright.targets.tenstorrent.summary import summary_of

    summary = summary_of(program._card.module)
    lines = [
        f"{len(summary.device_ops):,} ops on the card and {len(summary.host_ops):,} on the host, "
        f"{summary.weight_bytes / 2**20:,.1f} MiB of weights and {summary.activation_bytes / 2**20:,.1f} MiB of "
        "activations in DRAM"
    ]
    reasons = Counter((each.op, each.reason) for each in summary.host_ops)
    lines += [f"  host: {count} × {op}: {reason}" for (op, reason), count in reasons.most_common(_REASONS_SHOWN)]
    lines += [f"  and {len(reasons) - _REASONS_SHOWN} more kinds"] * (len(reasons) > _REASONS_SHOWN)
    facts = summary._asdict() | {"device_ops": len(summary.device_ops)}
    return facts | {
        "host_ops": len(summary.host_ops),
        "hoisted": [each._asdict() for each in summary.host_ops],
    }, "\n".join(lines)


@flags.with_keywords(target=None)
def check(
    name: flags.SourceName,
    shape: flags.ShapeText = None,
    max_length: Annotated[
        int | None,
        typer.Option("--generate", metavar="LENGTH", help="Check an hf: source's generation loop, for so many tokens."),
    ] = None,
    as_json: flags.Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Have real ttnn validate a program on its mock device. TTNN_PYTHON names a Python that has ttnn."""
    from tilewright.ir.chips import chip_for
    from tilewright.targets.tenstorrent.mock.environment import ttnn_package
    from tilewright.targets.tenstorrent.mock.judge import Judge

    keywords = for_a_card(name, keywords)
    sizes, chip = flags.parse_shape(shape), chip_for(keywords["target"])
    if chip is None:
        raise typer.BadParameter("check is for a card", param_hint="--target")
    ttnn_package()  # its absence is told before the wait
    with step(f"loading {name}"):
        source = open_source(name, sizes, weights=False) if max_length is None else None
    with step("compiling"):
        made = source.compile_any(**keywords) if source else open_generator(name, max_length, keywords)
    program = made if isinstance(made, Program) else made._steps.longest
    with Judge(chip.architecture, program._card.options.mesh_shape) as judge, step("running on the mock device"):
        rejection = made._card.check(judge)
    facts, summary = placement(program)
    if as_json:
        show_json({"accepted": rejection is None, "rejection": rejection and rejection._asdict()} | facts)
    else:
        print(rejection or f"ttnn accepts it for {chip.name}: {summary}")
    if rejection:
        raise typer.Exit(1)
