"""What a design costs: its cycles, its error against f64, and for a library of cells its area and delay."""

import copy
import math
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.loops.expr import walk
from tilewright.runtime.comparing import correlation
from tilewright.targets.verilog.logic.systemverilog import systemverilog
from tilewright.targets.verilog.real.host import exact_values
from tilewright.targets.verilog.real.kernels import FUNCTION
from tilewright.targets.verilog.synthesis import synthesize

if TYPE_CHECKING:
    from tilewright.targets.verilog.built import Hardware

_MOST_ITEMS = 1 << 16
_WIDTH, _HEIGHT = 560, 320
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em; color: #1c2330 }
pre { background: #f3f5f8; padding: 1em; white-space: pre-wrap } text { font-size: 12px } line { stroke: #d5dae2 }
circle { fill: #1d4ed8 }
"""


@np.errstate(all="ignore")
def _errors(actual: Any, expected: Any) -> dict[str, float | None]:
    """Each is relative to the results' own size. It is None where only one of the two is finite."""
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    differences, sizes = np.where(is_same, 0, abs(actual - expected)), np.where(np.isfinite(expected), abs(expected), 0)
    errors = {
        "largest": differences.max() / (sizes.max() or 1),
        "rms": np.linalg.norm(differences) / (np.linalg.norm(sizes) or 1),
    }
    return {
        key: float(x) if np.isfinite(x) else None
        for key, x in (errors | {"pcc": correlation(actual, expected)}).items()
    }


def facts_of(hardware: "Hardware") -> dict[str, Any]:
    formulas: Any = hardware.formulas
    design, options, inputs = hardware.design, hardware.options, hardware.typical_inputs(_MOST_ITEMS)
    (codes, counts), exact = (
        hardware.simulator(hardware.encode(inputs)),
        exact_values(formulas, inputs, formulas.outputs),
    )
    held = {x: each.values for x, each in formulas.tensors.items() if each.values is not None}
    held |= {storage: inputs[position] for position, storage in formulas.inputs.items()}
    clipped = {x: int(x.dtype.overflows(values.astype(np.float64)).sum()) for x, values in held.items()}
    clipped |= {kernel.result.storage: count for kernel, count in zip(formulas.kernels, counts, strict=True)}
    functions = (
        (kernel.name, x.data)
        for kernel in formulas.kernels
        for root in kernel.roots
        for x in walk(root)
        if x.op == FUNCTION
    )
    made = [*formulas.inputs.values(), *(kernel.result.storage for kernel in formulas.kernels)]
    facts = {
        "fits": True,
        "formats": ", ".join(dict.fromkeys(str(each.wanted) for each in formulas.tensors.values())),
        "structure": "loops" if hardware.units else "datapath",
        "units": hardware.units,
        "items": formulas.items,
        "cycles": design.cycles,
        "interval": design.interval,
        "clock_period": options.clock_period,
        "memory_bits": design.memory_bits,
        "weight_words": len(design.weights),
        "weight_bits": design.weight_bits,
        "tensors": [
            {"name": each.name, "format": str(x.dtype), "size": x.size} for x, each in formulas.tensors.items()
        ],
        "ranges": [
            {"name": formulas.tensors[x].name, "range": pair}
            for x, pair in zip(made, hardware.ranges or (), strict=False)
        ],
        "functions": [
            {"kernel": name, "of": x.name, "method": x.unit.method, "ulps": x.unit.approximation.error}
            | {
                "every_input_tried": x.unit.approximation.is_exhaustive,
                "nan_beyond": None if math.isinf(most := x.unit.approximation.largest) else most,
            }
            for name, x in functions
        ],
        "judged_on": f"{len(exact[0]):,} {'calibration' if options.calibration else 'seeded'} items",
        "errors": {
            hardware.words[x]: _errors(x.dtype.decode(codes[x]).astype(np.float64), each.astype(np.float64))
            for x, each in zip(formulas.outputs, exact, strict=True)
        },
        "saturations": [
            {"name": formulas.tensors[x].name, "format": str(x.dtype), "count": count}
            for x, count in clipped.items()
            if count
        ],
    }
    if not options.liberty:
        return facts | dict.fromkeys(("area", "delay"))
    text, is_clocked = systemverilog(design.top), bool(design.top.timing_ports)
    costs = synthesize(text, design.top.name, Path(options.liberty), is_clocked=is_clocked, is_flat=not hardware.units)
    return facts | costs._asdict() | {"liberty": Path(options.liberty).name}


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    kind = f"loops with {facts['units']} units" if facts["units"] else "a datapath"
    yield f"{facts['formats']}: {kind}"
    yield f"  cycles: {facts['cycles']:,} for an item, and one may start every {facts['interval']:,}; a call has {facts['items']:,}"
    if facts["units"]:
        yield f"  memory: {facts['memory_bits']:,} bits on the chip; {facts['weight_words']:,} words of {facts['weight_bits']} bits behind the port"
    if facts["area"] is None:
        yield "  area and delay: give liberty, a library of cells"
    else:
        asked = f" (pipelined for {facts['clock_period']:g})" if facts["clock_period"] else ""
        yield f"  area: {facts['area']:,.0f} in {facts['cells']:,} cells; delay: {facts['delay']:.2f} ns{asked}; on {facts['liberty']}"
    for name, errors in facts["errors"].items():
        shown = {
            key: "not finite" if x is None else f"{x:.5f}" if key == "pcc" else f"{x:.1e}" for key, x in errors.items()
        }
        yield f"  error of {name} against f64, on {facts['judged_on']}: rms {shown['rms']}, largest {shown['largest']}, PCC {shown['pcc']}"
    for each in facts["functions"]:
        beyond = f"; NaN beyond {each['nan_beyond']:.4g}" if each["nan_beyond"] is not None else ""
        yield f"  {each['kernel']}: {each['of']} from {each['method']}, within {each['ulps']:g} ulp{beyond}"
    yield from (f"  {x['name']}: {x['count']:,} values did not fit {x['format']}" for x in facts["saturations"])


def _plot(points: Sequence[tuple[str, float, float]]) -> Iterator[str]:
    """Each has a label, an area and an error. The error's scale is logarithmic."""
    widest = max(area for _, area, _ in points) * 1.15 or 1
    low, high = (
        math.floor(min(math.log10(x) for *_, x in points)),
        math.floor(max(math.log10(x) for *_, x in points)) + 1,
    )
    yield f'<svg role="img" aria-label="Error against area" width="{_WIDTH + 110}" viewBox="-70 -15 {_WIDTH + 110} {_HEIGHT + 65}">'
    for power in range(low, high + 1):
        y = (high - power) / (high - low) * _HEIGHT
        yield f'<line x2="{_WIDTH}" y1="{y:.0f}" y2="{y:.0f}"/><text x="-8" y="{y + 4:.0f}" text-anchor="end">1e{power}</text>'
    for share in np.linspace(0, 1, 5):
        yield f'<text x="{share * _WIDTH:.0f}" y="{_HEIGHT + 20}" text-anchor="middle">{float(f"{share * widest:.3g}"):,.0f}</text>'
    for label, area, error in points:
        x, y = area / widest * _WIDTH, (high - math.log10(error)) / (high - low) * _HEIGHT
        yield f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5"/><text x="{x + 9:.0f}" y="{y - 5:.0f}">{escape(label)}</text>'
    yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 42}" text-anchor="middle">Area</text>'
    yield f'<text transform="translate(-55 {_HEIGHT / 2}) rotate(-90)" text-anchor="middle">RMS error against f64</text></svg>'


class Report:
    """Made by `Program.report`. Printing it gives a summary. The sum of several compares their designs."""

    def __init__(self, designs: Sequence[dict[str, Any]]) -> None:
        self._designs = designs

    def __add__(self, other: "Report") -> "Report":
        return Report([*self._designs, *other._designs])

    def to_json(self) -> dict[str, Any]:
        return copy.deepcopy(self._designs[0] if len(self._designs) == 1 else {"fits": True, "designs": self._designs})

    def to_html(self) -> str:
        """One page, with no script. A design with no error, or none that is finite, has no place on its plot."""
        errors = [[each["rms"] for each in facts["errors"].values()] for facts in self._designs]
        pairs = zip(self._designs, errors, strict=True)
        points = [
            (x["formats"], x["area"], max(rms))
            for x, rms in pairs
            if x["area"] is not None and None not in rms and max(rms)
        ]
        head = (
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Error and area</title><style>{_STYLE}</style>'
        )
        return "\n".join(
            [
                head,
                "<h1>Error and area</h1>",
                *(_plot(points) if points else ()),
                f"<pre>{escape(str(self))}</pre></html>\n",
            ]
        )

    def __str__(self) -> str:
        return "\n".join(line for facts in self._designs for line in _lines(facts))

    __repr__ = __str__
