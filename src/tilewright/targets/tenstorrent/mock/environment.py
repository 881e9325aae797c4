"""What ttnn needs to open a mock device: a description of the board, and something in its kernel compiler's place."""

import os
import struct
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tilewright.errors import DeviceError
from tilewright.options import ONE_CHIP, Mesh
from tilewright.targets.tenstorrent.card import HOW_TO_GET_TTNN

# Cluster descriptors of one board each. The masks name the rows or columns that are harvested.
_BOARDS = {
    ("wormhole_b0", (1, 2)): """
        arch: {0: wormhole_b0, 1: wormhole_b0}
        chips: {0: [0, 0, 0, 0], 1: [1, 0, 0, 0]}
        harvesting: {0: {noc_translation: true, harvest_mask: 65}, 1: {noc_translation: true, harvest_mask: 5}}
        boards: [[{board_id: 72058994491072686}, {board_type: n300}, {chips: [0, 1]}]]
        chips_with_mmio: [{0: 0}]
        ethernet_connections: [[{chip: 0, chan: 8}, {chip: 1, chan: 0}], [{chip: 0, chan: 9}, {chip: 1, chan: 1}]]
    """,
    ("wormhole_b0", ONE_CHIP): """
        arch: {0: wormhole_b0}
        chips: {0: [0, 0, 0, 0]}
        harvesting: {0: {noc_translation: true, harvest_mask: 64}}
        boards: [[{board_id: 72059269368820857}, {board_type: n150}, {chips: [0]}]]
        chips_with_mmio: [{0: 0}]
        ethernet_connections: []
    """,
    ("blackhole", ONE_CHIP): """
        arch: {0: blackhole}
        chips: {}
        chip_unique_ids: {0: 1}
        asic_locations: {0: 0}
        harvesting:
          0: {noc_translation: true, harvest_mask: 192, dram_harvesting_mask: 0,
              eth_harvesting_mask: 288, pcie_harvesting_mask: 2}
        boards: [[{board_id: 4402341478400}, {board_type: p150}, {chips: [0]}]]
        chips_with_mmio: [{0: 0}]
        ethernet_connections: []
    """,
}
# ttnn builds each kernel even for a mock. This answers every build with the same empty program.
_COMPILER = """#!/bin/sh
empty="${0%/*}/empty.elf"
for argument; do
    case "$previous" in
        -o) output=$argument ;;
        -MF) dependencies=$argument ;;
    esac
    previous=$argument
done
if [ -z "$output" ]; then echo "no compiler"; exit; fi
if [ -n "$dependencies" ]; then echo "$output: $empty" > "$dependencies"; fi
exec cp "$empty" "$output"
"""
# None of these opens a socket, or writes outside the scratch folder.
_QUIET = {
    "TT_METAL_INSPECTOR": "0",
    "TT_METAL_INSPECTOR_RPC": "0",
    "TT_METAL_DISPATCH_TELEMETRY_DISABLE": "1",
    "TRACY_ONLY_LOCALHOST": "1",
    "OMPI_MCA_btl": "self",
    "TT_LOGGER_LEVEL": "Error",
    "LOGURU_LEVEL": "ERROR",
}


def _empty_program() -> bytes:
    """A 32-bit RISC-V ELF file that only returns. ttnn's loader insists on relocations and symbols."""
    address, file_header, program_header, section_header = 0x6000, 52, 32, 40
    names = ["", ".text", ".rela.text", ".symtab", ".strtab"]
    # Each section's contents, then its type, flags, address, link, info and entry size.
    sections = [
        (b"", 0, 0, 0, 0, 0, 0),
        (struct.pack("<4I", 0x00008067, *[0x00000013] * 3), 1, 0b110, address, 0, 0, 0),  # ret, and three nops
        (struct.pack("<3I", address, 0, 0), 4, 0x40, 0, 3, 1, 12),
        (bytes(16), 2, 0, 0, 4, 1, 16),
        ("\0".join([*names, ""]).encode().ljust(48, b"\0"), 3, 0, 0, 0, 0, 0),
    ]
    start, contents, table = 128, b"", b""
    for number, (data, kind, flags, place, link, info, entry) in enumerate(sections):
        name, offset = sum(len(each) + 1 for each in names[:number]), start + len(contents)
        fields = name, kind, flags, place, offset, len(data), link, info, 4, entry
        table += struct.pack("<10I", *fields) if number else bytes(section_header)
        contents += data
    executable, riscv = 2, 243
    head = b"\x7fELF\x01\x01\x01" + bytes(9)
    head += struct.pack("<2H5I", executable, riscv, 1, address, file_header, start + len(contents), 0)
    head += struct.pack("<6H", file_header, program_header, 1, section_header, len(sections), len(sections) - 1)
    head += struct.pack("<8I", 1, start, address, address, 16, 16, 0b101, 16)  # the code, loaded to read and run
    return head.ljust(start, b"\0") + contents + table


def interpreter() -> str:
    return os.environ.get("TTNN_PYTHON") or sys.executable


def ttnn_package() -> Path:
    find = "import importlib.util as u; u.find_spec('torch').origin; print(u.find_spec('ttnn').origin)"
    try:
        found = subprocess.run([interpreter(), "-c", find], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        problem = ("cannot run {}" if isinstance(error, OSError) else "{} lacks ttnn or torch").format(interpreter())
        raise DeviceError(f"{problem}\n  hint: {HOW_TO_GET_TTNN}, and name its Python in TTNN_PYTHON") from None
    return Path(found.stdout.strip()).parent


@contextmanager
def mock_environment(architecture: str, mesh: Mesh = ONE_CHIP) -> Iterator[dict[str, str]]:
    """The variables under which `interpreter` finds a mock of that board."""
    board = architecture, (min(mesh), max(mesh))  # ttnn opens a row of chips as a column too
    if board not in _BOARDS:
        raise DeviceError(f"there is no mock of {mesh[0]}×{mesh[1]} such chips; the one mock of a mesh is the n300's")
    package = ttnn_package()
    with TemporaryDirectory(prefix="tilewright-mock-") as name:
        scratch = Path(name)
        (tools := scratch / "root/runtime/sfpi/compiler/bin").mkdir(parents=True)
        for part in ("tt_metal", "ttnn", "runtime/hw"):
            (scratch / "root" / part).symlink_to(package / part)
        (tools / "empty.elf").write_bytes(_empty_program())
        (tools / "riscv-tt-elf-g++").write_text(_COMPILER)
        (tools / "riscv-tt-elf-g++").chmod(0o700)
        (scratch / "board.yaml").write_text(textwrap.dedent(_BOARDS[board]))
        own = {key: value for key, value in os.environ.items() if not key.startswith(("TT_METAL_", "PYTHONPATH"))}
        paths = {
            "TT_METAL_MOCK_CLUSTER_DESC_PATH": "board.yaml",
            "TT_METAL_RUNTIME_ROOT": "root",
            "TT_METAL_CACHE": "kernels",  # where no real card will find the empty ones
            "TT_METAL_LOGS_PATH": "logs",
        }
        yield own | _QUIET | {key: str(scratch / path) for key, path in paths.items()}
