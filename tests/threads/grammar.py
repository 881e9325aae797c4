"""Rewrites numbers.json from Khronos's machine-readable grammar (MIT licence), with the names that our source uses."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE, GRAMMAR = ROOT / "src/tilewright/targets/vulkan", ROOT / ".vulkan/include/spirv/unified1"
NUMBERS = SOURCE / "spirv/numbers.json"
KINDS = """AddressingModel BuiltIn Capability CooperativeMatrixLayout CooperativeMatrixUse Decoration ExecutionMode
ExecutionModel FunctionControl LoopControl MemoryAccess MemoryModel MemorySemantics Scope SelectionControl
StorageClass"""
#: The source puts these together from parts.
BUILT = """ConstantTrue ConstantFalse Float64 StorageBuffer16BitAccess
Binding DescriptorSet SpecId NonWritable Aliased Coherent """


def numbers():
    text = BUILT + "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    words = set(re.findall(r"\w+", text)) | {name + vendor for vendor, name in re.findall(r"(KHR|EXT)\.(\w+)", text)}
    core, glsl = (
        json.loads((GRAMMAR / f"{x}.grammar.json").read_text()) for x in ("spirv.core", "extinst.glsl.std.450")
    )
    tables = {"Op": {x["opname"].removeprefix("Op"): x["opcode"] for x in core["instructions"]}}
    tables["GLSL.std.450"] = {x["opname"]: x["opcode"] for x in glsl["instructions"]}
    for kind in (each for each in core["operand_kinds"] if each["kind"] in KINDS.split()):
        tables[kind["kind"]] = {
            name: int(str(x["value"]), 0)
            for x in kind["enumerants"]
            for name in (x["enumerant"], *x.get("aliases", ()))
        }
    return {
        kind: {name: n for name, n in x.items() if {name, name.removesuffix("KHR")} & words}
        for kind, x in tables.items()
    }


if __name__ == "__main__":
    NUMBERS.write_text("{\n" + ",\n".join(f'  "{kind}": {json.dumps(x)}' for kind, x in numbers().items()) + "\n}\n")
