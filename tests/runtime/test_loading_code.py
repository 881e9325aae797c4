"""LLVM's loader ends the process if an object needs more memory than it reserved."""

import subprocess
import sys

SCRIPT = """
from tilewright.targets.cpu.codegen import object_code
from tilewright.targets.cpu.machine import host
from tilewright.targets.cpu.native import Library

def piece(name, addresses):
    calls = "".join(f"call double @{each}(double 1.0) nobuiltin\\n" for each in ("sin", "cos", "tan", "erf", "erfc"))
    stores = "".join(f"store volatile ptr @kernel{n}, ptr %p\\n" for n in range(addresses))
    declared = [f"declare double @{each}(double)" for each in ("sin", "cos", "tan", "erf", "erfc")]
    declared += [f"declare void @kernel{n}()" for n in range(addresses)]
    return object_code("\\n".join([*declared, f"define void @{name}(ptr %p) {{ {calls} {stores} ret void }}"]), host())

kernels = object_code("\\n".join(f"define void @kernel{n}() {{ ret void }}" for n in range(520)), host())
for addresses in range(500, 516):
    assert Library(kernels, piece("first", 0), piece("last", addresses)).address("last")
"""


def test_a_table_of_addresses_that_just_fills_a_page_leaves_room_for_outside_functions():
    assert subprocess.run([sys.executable, "-c", SCRIPT], check=False).returncode == 0
