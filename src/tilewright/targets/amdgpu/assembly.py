"""The passes from the amdgcn dialect to a kernel's text, with the descriptor and the metadata that a runtime needs."""

import json
import re
from collections.abc import Collection
from typing import Any

from xdsl.ir import Block

from tilewright.errors import KernelError
from tilewright.ir.definition import decode
from tilewright.ir.diagnostics import diagnostic
from tilewright.loops.threads.machine import DoesNotFitError
from tilewright.loops.threads.placement import place_shared
from tilewright.targets.amdgpu import dialect
from tilewright.targets.amdgpu.allocate import allocate
from tilewright.targets.amdgpu.chips import SHARED_BYTES, Chip
from tilewright.targets.amdgpu.dialect import FILES, INSTRUCTIONS, registers_of
from tilewright.targets.amdgpu.flatten import flatten
from tilewright.targets.amdgpu.hazards import insert_no_ops
from tilewright.targets.amdgpu.listing import predecessors
from tilewright.targets.amdgpu.schedule import schedule
from tilewright.targets.amdgpu.waits import insert_waits
from tilewright.targets.gpu.image import Kernel

#: In their order.
PASSES = "schedule", "reuse-lds", "coalesce", "allocate", "waits", "hazards"
#: What follows the code, since instructions are fetched ahead: `s_nop` on CDNA, and `s_code_end` on RDNA.
_PADDING = {
    True: [".p2alignl 6, 0xbf800000", ".fill 256, 4, 0xbf800000"],
    False: [".p2alignl 7, 0xbf9f0000", ".fill 96, 4, 0xbf9f0000"],
}
_SCALARS_OF_THE_SYSTEM = 6
_LONGEST_LOOP = (128 << 10) // 12  # a branch's reach, over the longest instruction


def _metadata(symbol: str, chip: Chip, facts: dict[str, int]) -> str:
    """JSON is YAML."""
    pointers = [
        {".offset": 8 * n, ".size": 8, ".value_kind": "global_buffer", ".address_space": "global"}
        for n in range(facts["buffers"])
    ]
    sizes = [
        {".offset": 8 * len(pointers) + 4 * n, ".size": 4, ".value_kind": "by_value"} for n in range(facts["sizes"])
    ]
    kernel = {".name": symbol, ".symbol": f"{symbol}.kd", ".args": pointers + sizes, ".wavefront_size": chip.wave}
    kernel |= {".kernarg_segment_size": facts["argument_bytes"], ".kernarg_segment_align": 8}
    kernel |= {".group_segment_fixed_size": facts["lds_bytes"], ".private_segment_fixed_size": 0}
    kernel |= {".sgpr_count": facts["sgprs"] + _SCALARS_OF_THE_SYSTEM * chip.is_cdna, ".vgpr_count": facts["all_vgprs"]}
    kernel |= {".max_flat_workgroup_size": facts["threads"]} | ({".agpr_count": facts["agprs"]} if chip.is_cdna else {})
    head = f"---\namdhsa.version: [1, 2]\namdhsa.target: amdgcn-amd-amdhsa--{chip.name}"
    return f"{head}\namdhsa.kernels:\n  - {json.dumps(kernel)}\n..."


def _descriptor(chip: Chip, facts: dict[str, int]) -> list[str]:
    fields = {"kernarg_size": facts["argument_bytes"], "group_segment_fixed_size": facts["lds_bytes"]}
    fields |= {
        "user_sgpr_count": chip.user_registers,
        "user_sgpr_kernarg_segment_ptr": 1,
        "system_sgpr_workgroup_id_x": 1,
    }
    fields |= {
        "next_free_vgpr": facts["all_vgprs"],
        "next_free_sgpr": facts["sgprs"],
        "reserve_vcc": 0,
        "float_denorm_mode_32": 3,
    }
    fields |= {"accum_offset": -(-facts["vgprs"] // 4) * 4} if chip.is_cdna else {"wavefront_size32": 1}
    return [f"    .amdhsa_{name} {value}" for name, value in fields.items()]


def _require_pins(body: Block) -> None:
    for op in body.walk():
        if any(each.file in FILES and each.first is None for each in map(registers_of, op.results)) or op.regions:
            raise diagnostic(
                KernelError,
                op.location,
                "with the pass allocate off, every value needs a pin, and a loop's counter has none",
            )


def assemble(
    body: Block, name: str, chip: Chip, *, threads: int, buffers: int, sizes: int = 0, skip: Collection[str] = ()
) -> Kernel:
    """The body gains its registers. Its arguments are so many addresses, and then so many 32-bit sizes."""
    symbol = re.sub(r"\W", "_", name, flags=re.ASCII)
    symbol = f"kernel_{symbol}" if re.fullmatch(r"[vas]\d*|\d.*|exec.*|vcc.*|scc|m0|null|off", symbol) else symbol
    if "schedule" not in skip:
        schedule(body, chip)
    lds = {op.results[0]: decode(op.properties["bytes"]) for op in body.walk() if isinstance(op, dialect.Lds)}
    is_barrier: Any = lambda op: "reuse-lds" not in skip and type(op) is INSTRUCTIONS["s_barrier"]  # noqa: E731
    starts, lds_bytes = place_shared(body, lds, is_barrier, SHARED_BYTES)
    if "allocate" in skip:
        _require_pins(body)
    allocate(body, chip, coalesces="coalesce" not in skip)
    code = flatten(body, symbol, chip, starts)
    code = code if "waits" in skip else insert_waits(code, chip)
    code = code if "hazards" in skip else insert_no_ops(code, chip)
    spans = (sources[-1] - number for number, sources in enumerate(predecessors(code)) if len(sources) > 1)
    if max(map(abs, spans), default=0) > _LONGEST_LOOP:
        raise DoesNotFitError(f"a loop has more than {_LONGEST_LOOP:,} instructions, which a branch may not reach")
    used = [
        ("v", 0),
        ("s", chip.user_registers),
        *(register for each in code for register in (*each.reads, *each.writes)),
    ]
    facts = {f"{file}gprs": max((n + 1 for own, n in used if own == file), default=0) for file in FILES}
    facts["all_vgprs"] = -(-facts["vgprs"] // 4) * 4 + facts["agprs"] if facts["agprs"] else facts["vgprs"]
    facts |= {
        "threads": threads,
        "lds_bytes": lds_bytes,
        "buffers": buffers,
        "sizes": sizes,
        "argument_bytes": 8 * buffers + 4 * sizes,
    }
    facts["occupancy"] = chip.occupancy(facts["all_vgprs"], lds_bytes, threads)
    lines = [
        f'.amdgcn_target "amdgcn-amd-amdhsa--{chip.name}"',
        ".amdhsa_code_object_version 5",
        ".text",
        f".globl {symbol}",
        ".p2align 8",
        f".type {symbol},@function",
    ]
    lines += [f"{symbol}:", *map(str, code), *_PADDING[chip.is_cdna]]
    lines += [".rodata", ".p2align 6", f".amdhsa_kernel {symbol}", *_descriptor(chip, facts), ".end_amdhsa_kernel"]
    return Kernel(
        symbol,
        "\n".join([*lines, ".amdgpu_metadata", _metadata(symbol, chip, facts), ".end_amdgpu_metadata", ""]),
        facts=facts,
    )
