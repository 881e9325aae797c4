"""The area, delay and error of our hardware. Yosys and OpenSTA must be on PATH.

operators LIBERTY [HARDFLOAT]    combinational operators, beside Berkeley HardFloat's if its source folder is given
models LIBERTY...                the models of examples/hardware_models.py, in bf16 and pipelined for 10 ns
"""

import re
import runpy
import sys
from pathlib import Path

import torch
from printing import header, row

import tilewright as tw
from tilewright.targets.verilog.synthesis import synthesize

FORMATS = {"f32": (8, 24), "f16": (5, 11), "bf16": (8, 8)}
# Its operators take a recoded form, so IEEE values are converted on the way in and out.
HARDFLOAT = """module top (input [{last}:0] a, b, output [{last}:0] y);
  wire [{last} + 1:0] p, q, r;
  fNToRecFN #({e}, {s}) first (a, p);
  fNToRecFN #({e}, {s}) second (b, q);
  {name}RecFN #({e}, {s}) operator (.control(1'b1), {more}.a(p), .b(q),
    .roundingMode(3'd0), .out(r), .exceptionFlags());
  recFNToFN #({e}, {s}) back (r, y);
endmodule
"""


def hardfloat(folder, operator, format, liberty):
    def expanded(name):
        text = next(
            Path(folder).glob(f"**/{name}") if "special" not in name else Path(folder).glob(f"RISCV/{name}")
        ).read_text()
        return re.sub(r'`include "(.*)"', lambda found: expanded(found[1]), text)

    names = (
        "HardFloat_primitives HardFloat_rawFN HardFloat_specialize isSigNaNRecFN fNToRecFN recFNToFN addRecFN mulRecFN"
    )
    (e, s), more = FORMATS[format], ".subOp(1'b0), " * (operator == "add")
    top = HARDFLOAT.format(e=e, s=s, last=e + s - 1, name=operator, more=more)
    return synthesize(
        "\n".join([*(expanded(f"{x}.v") for x in names.split()), top]),
        "top",
        Path(liberty),
        is_clocked=False,
        is_flat=True,
    )


def facts(model, args, liberty, **options):
    return tw.compile(model, args, target="verilog", liberty=liberty, **options).report().to_json()


def operators(liberty, folder=None):
    header("Operator", "Area", "Delay, ns", "HardFloat's area", "Its delay")
    for name, format in [(x, y) for x in ("mul", "add") for y in FORMATS] + [("dot", "bf16")]:
        ours = facts(getattr(torch, name), tuple(torch.randn(2, 8)), liberty, activation_dtype=format)
        theirs = hardfloat(folder, name, format, liberty) if folder and name != "dot" else None
        row(
            f"{name} {format}",
            f"{ours['area']:,.0f}",
            f"{ours['delay']:.1f}",
            *([f"{theirs.area:,.0f}", f"{theirs.delay:.1f}"] if theirs else ["", ""]),
        )


def models(*libraries):
    header("Model", "Cells", "Cycles", "PCC against f64", "Area, mm²", "Delay, ns", "Latches")
    examples = runpy.run_path(str(Path(__file__).parents[1] / "examples/hardware_models.py"))
    for name, liberty in ((x, y) for x in ("fir", "cnn", "llama_layer") for y in libraries):
        found = facts(*examples[name](), liberty, activation_dtype="bf16", clock_period=10)
        pcc = f"{found['errors']['result']['pcc']:.5f}"
        row(
            name,
            found["liberty"].partition("_")[0],
            f"{found['cycles']:,}",
            pcc,
            f"{found['area'] / 1e6:.3f}",
            f"{found['delay']:.1f}",
            str(found["latches"]),
        )


if __name__ == "__main__":
    {"operators": operators, "models": models}[sys.argv[1]](*sys.argv[2:])
