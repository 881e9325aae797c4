"""What a design costs: its cycles, its error against f64, and for a library of cells its area and delay."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.loops.expr import walk
from tilewright.runtime.comparing import correlation
from tilewright.targets.verilog.logic.systemverilog import systemverilog
from tilewright.targets.verilog.page import page_of
from tilewright.targets.verilog.real.host import exact_values
from tilewright.targets.verilog.real.kernels import FUNCTION
from tilewright.targets.verilog.synthesis import synthesize

if TYPE_CHECKING:
    from tilewright.targets.verilog.built import Hardware

_MOST_ITEMS = 1 << 16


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
                "bounds": x.unit.approximation.bounds,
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
    lines = [
        "{formats}: " + ("loops with {units} units" if facts["units"] else "a datapath"),
        "  cycles: {cycles:,} for an item, and one may start every {interval:,}; a call has {items:,}",
    ]
    if facts["units"]:
        lines.append("  memory: {memory_bits:,} bits; {weight_words:,} words of {weight_bits} bits behind the port")
    if facts["area"] is None:
        lines.append("  area and delay: give liberty, a library of cells")
    else:
        lines.append("  area: {area:,.0f} in {cells:,} cells; delay: {delay:.2f} ns; on {liberty}")
    yield from (each.format_map(facts) for each in lines)
    for name, errors in facts["errors"].items():
        rms, largest, pcc = (
            "not finite" if errors[key] is None else format(errors[key], style)
            for key, style in (("rms", ".1e"), ("largest", ".1e"), ("pcc", ".5f"))
        )
        yield f"  error of {name} against f64, on {facts['judged_on']}: rms {rms}, largest {largest}, PCC {pcc}"
    for each in facts["functions"]:
        beyond = f"; {each['bounds']}" * bool(each["bounds"])
        yield f"  {each['kernel']}: {each['of']} from {each['method']}, within {each['ulps']:g} ulp{beyond}"
    yield from (f"  {x['name']}: {x['count']:,} values did not fit {x['format']}" for x in facts["saturations"])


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
        return page_of(points, str(self))

    def __str__(self) -> str:
        return "\n".join(line for facts in self._designs for line in _lines(facts))

    __repr__ = __str__
