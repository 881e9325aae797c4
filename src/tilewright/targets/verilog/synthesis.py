"""Area from Yosys and delay from OpenSTA, for a library of cells. Neither counts wires."""

import gzip
import json
import re
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import DeviceError, FileError
from tilewright.runtime import cache
from tilewright.targets.verilog import tools

_MAP = "-liberty cells.lib -dont_use *lpflow* -dont_use *probe*"
_PERIOD = 10_000
_TIMING = f"""read_liberty cells.lib
read_verilog netlist.v
link_design {{top}}
set_cmd_units -time ns
create_clock -name tick -period {_PERIOD} {{clock}}
set_input_delay 0 -clock tick [delete_from_list [all_inputs] {{clocks}}]
set_output_delay 0 -clock tick [all_outputs]
report_checks -digits 3
exit
"""
# A clocked design is mapped for speed. With no buffers, a net that reaches a whole memory would take 100 ns.
_FOR_SPEED = "-constr driver.sdc -script +strash;dch;map,-G,250;topo;buffer,-p,-N,10;upsize;dnsize"


class Costs(NamedTuple):
    #: In the library's unit, which is usually µm²; and in ns.
    area: float
    delay: float
    cells: int
    latches: int


def _library(path: Path) -> bytes:
    try:
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"cannot read the liberty file {path}: {getattr(error, 'strerror', None) or error}") from None
    if not re.search(rb"\blibrary\s*\(", text):
        raise FileError(f"{path} is not a liberty file: it defines no library")
    return text.removeprefix(b"\xef\xbb\xbf")


def _weakest_buffer(cells: bytes) -> str:
    names = re.findall(rb"\bcell\s*\(\s*\"?(\w*buf\w*)", cells, re.IGNORECASE)
    return min(names, key=lambda name: (len(name), name), default=b"").decode()


def _script(top: str, *, is_clocked: bool, is_flat: bool) -> str:
    return f"""read_verilog -sv design.sv
synth {"-flatten" * is_flat} {"-noabc" * is_clocked} -top {top}
tee -q -o generic.json stat -json -top {top}
dfflibmap -liberty cells.lib
abc {_MAP} {_FOR_SPEED * is_clocked}
opt_clean -purge
tee -q -o mapped.json stat -json -top {top} -liberty cells.lib
splitnets
write_verilog -noattr -noexpr -simple-lhs netlist.v
"""


def synthesize(text: str, top: str, liberty: Path, *, is_clocked: bool, is_flat: bool) -> Costs:
    """A design that is not flattened has each distinct module synthesized once."""
    yosys, sta, cells = tools.find("yosys", "the area"), tools.find("sta", "the delay"), _library(liberty)
    key = "\n".join([tools.run([yosys, "-V"]), str((zlib.crc32(cells), len(cells), is_flat)), text])
    if stored := cache.FORMULAS.fetch(key):
        return Costs(*json.loads(stored))
    clock = "[get_ports clock]" * is_clocked
    files = {"design.sv": text, "synthesis.ys": _script(top, is_clocked=is_clocked, is_flat=is_flat)}
    files["driver.sdc"] = f"set_driving_cell {_weakest_buffer(cells)}\nset_load 5\n"
    files["timing.tcl"] = _TIMING.format(top=top, clock=clock, clocks=clock or "{}")
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("cells.lib").write_bytes(cells)
        for file, contents in files.items():
            (folder / file).write_text(contents)
        tools.run([yosys, "-q", "-s", "synthesis.ys"], folder)
        generic, mapped = (
            json.loads((folder / f"{each}.json").read_text())["design"] for each in ("generic", "mapped")
        )
        timing = tools.run([sta, "-no_splash", "timing.tcl"], folder)
    slack = re.search(r"(-?[\d.]+)\s+slack", timing)
    if not slack and "No paths found" not in timing:
        raise DeviceError(f"OpenSTA gave no delay:\n{timing[-2000:]}")
    latches = sum(count for kind, count in generic["num_cells_by_type"].items() if "LATCH" in kind.upper())
    costs = Costs(
        mapped.get("area", 0.0), round(_PERIOD - float(slack[1]), 3) if slack else 0.0, mapped["num_cells"], latches
    )
    cache.FORMULAS.store({key: json.dumps(costs).encode()})
    return costs
