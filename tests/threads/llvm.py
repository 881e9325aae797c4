"""LLVM as the judge of our assembly: its assembler, and its own passes that insert waits and no-ops."""

import re
import subprocess
from itertools import count

from tilewright.targets.amdgpu.isa import VECTOR_UNITS, Unit
from tilewright.targets.amdgpu.listing import parse

_CURES = r"S_WAITCNT\w*|S_NOP|V_NOP\w*"
_RENAMED = {"V_ACCVGPR_READ_B32": "V_ACCVGPR_READ_B32_e64", "V_ACCVGPR_WRITE_B32": "V_ACCVGPR_WRITE_B32_e64"}
_RENAMED |= {
    "V_MOV_B32_DPP": "V_MOV_B32_dpp",
    "V_READFIRSTLANE_B32": "V_READFIRSTLANE_B32",
    "V_ACCVGPR_MOV_B32": "V_ACCVGPR_MOV_B32",
}
_RENAMED |= {"V_NOP": "V_NOP_e32", "V_ADD_F32_DPP": "V_ADD_F32_dpp"}


def arch_of(text):
    return re.search(r"amdhsa--(\w+)", text)[1]


def tool(name, arch, text, *flags):
    triple = "-triple" if name == "llvm-mc" else "-mtriple"
    command = [f"{name}-22", f"{triple}=amdgcn-amd-amdhsa", f"-mcpu={arch}", *flags, "-o", "-"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    assert not done.returncode, re.sub(r"(?s)# Machine code.*# End", "", done.stderr.decode())[:1000]
    return done.stdout.decode(errors="replace")


def _opcode(instruction, encoded, arch):
    """The pseudo-instruction that LLVM's passes know."""
    name, unit = instruction.name.upper(), instruction.row.unit
    if "WMMA" in name:
        return f"{name}_{'threeaddr' if instruction.sources[2] == 0 else 'twoaddr'}_w32"
    if "MFMA" in name:
        kind = "" if instruction.operands[0].registers.file == "a" else "_vgprcd"
        return re.sub(r"_(B?F\d+)$", r"\1", name) + "_1K" * name.endswith("BF16") + f"{kind}_e64"
    if unit in VECTOR_UNITS:
        fake = "_fake16" * (arch == "gfx1100" and "F16" in name)
        return _RENAMED.get(name) or f"{name}{fake}_{'e32' if '_e32' in encoded else 'e64'}"
    suffixes = {Unit.GLOBAL: "_SADDR", Unit.SCALAR_MEMORY: "_IMM", Unit.SHARED: "_gfx9" * ("PERMUTE" not in name)}
    return name + suffixes.get(unit, "")


def mir(text):
    arch, code, numbers = arch_of(text), [each for _, each in parse(text)], count(1)
    encoded = iter(tool("llvm-mc", arch, text, "-show-inst", "-mattr=-real-true16").split("<MCInst #")[1:])
    starts = {
        n: next(numbers) for n, x in enumerate(code) if x.name == "label" or code[n - 1].name.startswith("s_cbranch")
    }
    labels, lines = {x.operands[0]: starts[n] for n, x in enumerate(code) if x.name == "label"}, ["bb.0:"]
    for number, each in enumerate(code):
        lines += [f"bb.{starts[number]}:"] if number in starts else []
        if each.name != "label":
            found = re.findall(r"<MCOperand (\w+):(\S+?)>", own := next(encoded))
            operands = [
                f"${x.lower()}" if kind == "Reg" else x if kind == "Imm" else f"%bb.{labels[each.operands[0]]}"
                for kind, x in found
            ]
            operands = (
                operands[:-1] if "dpp" in each.name and arch == "gfx1100" else operands
            )  # RDNA's encoding has one more
            results = [operands.pop(0), "="] if each.row.result else []
            operands += ["implicit $exec", "implicit $mode"] * (
                each.row.unit in (*VECTOR_UNITS, Unit.GLOBAL, Unit.SHARED)
            )
            operands += ["implicit $scc"] * ("cbranch" in each.name) + ["implicit-def $scc"] * (
                each.row.unit is Unit.SCALAR or ("cmp_" in each.name[2:] and each.name[0] == "s")
            )
            lines.append(" ".join(["  ", *results, _opcode(each, own.split()[1], arch), ", ".join(operands)]))
    return (
        "---\nname: kernel\nmachineFunctionInfo: {isEntryFunction: true}\nbody: |\n"
        + "".join(f"  {x}\n" for x in lines)
        + "...\n"
    )


def additions(text):
    """The waits and no-ops that LLVM would add or strengthen, each with the instruction that needs it."""

    def cures(*passes):
        lines = (
            tool("llc", arch_of(text), machine, "-x", "mir", f"-run-pass={','.join(passes)}")
            .split("body:")[1]
            .splitlines()
        )
        found, pending = [], []
        for line in (x.strip() for x in lines if re.search(r"\b(S|V|DS|GLOBAL)_", x) and not re.search("S_SENDMSG", x)):
            if re.match(_CURES, line):
                pending.append(line)
            else:
                found.append((tuple(pending), line))
                pending = []
        return found

    machine = mir(text)
    pairs = zip(cures("none"), cures("si-insert-waitcnts", "post-RA-hazard-rec"), strict=True)
    return [new for old, new in pairs if not set(new[0]) <= set(old[0]) and "S_ENDPGM" not in new[1]]
