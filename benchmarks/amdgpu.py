"""Our AMDGPU assembly against LLVM's for the same threads: registers, and llvm-mca's cycles for one pass.

It needs opt-22, llc-22 and llvm-mca-22. LLVM optimizes at -O3, but unrolls no loop, so that the two do the same work.
"""

import re
import subprocess

import numpy as np
import torch
import torch.nn.functional as F
from printing import header, row

import tilewright as tw
from tilewright.ir import thread
from tilewright.ir.definition import decode, settings_of
from tilewright.ir.types import spec_of

CASES = {
    "Product, f16, 1024³": (F.linear, (2, 1024, 1024), torch.float16),
    "Product, f32, 1024³": (F.linear, (2, 1024, 1024), torch.float32),
    "Softmax, 4096 × 1024": (lambda x: x.softmax(-1), (1, 4096, 1024), torch.float32),
    "Layer norm, 4096 × 768": (lambda x: F.layer_norm(x, (768,)), (1, 4096, 768), torch.float32),
    "Attention, f16, 12 × 1024 × 64": (F.scaled_dot_product_attention, (3, 1, 12, 1024, 64), torch.float16),
}
PLAIN = (
    "addi=add subi=sub muli=mul divui=udiv andi=and ori=or xori=xor shli=shl shrui=lshr shrsi=ashr addf=fadd subf=fsub"
)
PLAIN = dict(pair.split("=") for pair in f"{PLAIN} mulf=fmul divf=fdiv negf=fneg".split())
CALLS = {"minsi": "smin", "maxsi": "smax", "absf": "fabs", "maxnumf": "maxnum", "minnumf": "minnum"}
FENCE = 'fence syncscope("workgroup") {}, !mmra !1'
UNUSED = "dispatch-ptr queue-ptr implicitarg-ptr dispatch-id workgroup-id-y workgroup-id-z workitem-id-y workitem-id-z"


class Translation:
    """From the thread dialect to LLVM's IR, for the ops that these kernels have."""

    def __init__(self, kernel):
        self.lines, self.globals, self.label = [], [], "entry"
        self.names = {each: f"ptr addrspace(1) %a{each.index}" for each in kernel.args}
        self.block(kernel.body.block)
        arguments = ", ".join(f"ptr addrspace(1) noalias align 16 %a{each.index}" for each in kernel.args)
        threads, unused = (
            decode(kernel.attributes[thread.THREADS]),
            " ".join(f'"amdgpu-no-{x}"' for x in UNUSED.split()),
        )
        head = (
            f'define amdgpu_kernel void @k({arguments}) {unused} "amdgpu-flat-work-group-size"="{threads},{threads}" {{'
        )
        self.text = "\n".join(
            [*self.globals, head, "entry:", *self.lines, "ret void }", '!1 = !{!"amdgpu-synchronize-as", !"local"}']
        )

    def do(self, type, text):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"{type} %v{len(self.lines) - 1}"

    def start(self, label):
        self.lines.append(f"{label}:")
        self.label = label

    def cast(self, value, type, how="bitcast"):
        return self.do(type, f"{how} {value} to {type}")

    def vector(self, words):
        kind = words[0].split()[0]
        made = (type := f"<{len(words)} x {kind}>") + " poison"
        for number, word in enumerate(words):
            made = self.do(type, f"insertelement {made}, {word}, i32 {number}")
        return made

    def parts(self, vector, count, kind):
        return [self.do(kind, f"extractelement {vector}, i32 {number}") for number in range(count)]

    def access(self, op, args, settings):
        space, nbytes = args[0].rpartition(" ")[0], settings["bytes"]
        offset = self.cast(args[1], "i64", "zext") if "(1)" in space else args[1]
        for step in offset, f"i32 {settings['plus']}":
            args[0] = self.do(space, f"getelementptr inbounds nuw i8, {args[0]}, {step}")
        type = f"<{nbytes // 4} x i32>" if nbytes >= 4 else f"i{8 * nbytes}"
        if op.results:
            loaded = self.do(type, f"load {type}, {args[0]}, align {nbytes}")
            return self.parts(loaded, nbytes // 4, "i32") if nbytes >= 4 else [self.cast(loaded, "i32", "zext")]
        value, then = self.vector(args[3:]) if nbytes >= 4 else self.cast(args[3], type, "trunc"), f"b{len(self.lines)}"
        self.lines += [f"br {args[2]}, label %{then}, label %{then}.end", f"{then}:"]
        self.lines += [f"store {value}, {args[0]}, align {nbytes}", f"br label %{then}.end"]
        self.start(f"{then}.end")
        return []

    def matrix(self, op, args, unit):
        count = len(op.results)
        half, sums, is_wmma = (len(args) - count) // 2, self.vector(args[-count:]), "wmma" in unit
        type = "float" if half == 1 else f"<{2 * half} x half>"
        operands = ", ".join([*(self.cast(self.vector(x), type) for x in (args[:half], args[half:-count])), sums])
        name = "wmma.f32.16x16x16.f16.v8f32.v16f16" if is_wmma else f"mfma.f32.{''.join(unit.split('_')[3:])}"
        made = self.do(
            kind := f"<{count} x float>", f"call {kind} @llvm.amdgcn.{name}({operands}{', i32 0' * 3 * (not is_wmma)})"
        )
        return self.parts(made, count, "float")

    def shuffle(self, value, xor):
        if control := {1: 0xB1, 2: 0x4E, 8: 0x128}.get(xor):
            return self.do(
                "i32", f"call i32 @llvm.amdgcn.update.dpp.i32(i32 poison, {value}, i32 {control}, i32 15, i32 15, i1 1)"
            )
        other = self.do("i32", f"xor {self.do('i32', 'call i32 @llvm.amdgcn.workitem.id.x()')}, {xor}")
        return self.do("i32", f"call i32 @llvm.amdgcn.ds.bpermute({self.do('i32', f'shl {other}, 2')}, {value})")

    def loop(self, op, args):
        body, before, top = op.regions[0].block, self.label, f"loop{len(self.lines)}"
        self.lines.append(f"br label %{top}")
        self.start(top)
        first, starts = len(self.lines), ["i32 0", *args[1:]]
        carried = [self.do(each.split()[0], "phi") for each in starts]
        self.names.update(zip(body.args, carried, strict=True))
        ends = self.block(body)
        ends = [self.do("i32", f"add nsw {carried[0]}, 1"), *ends]
        for number, (start, end) in enumerate(zip(starts, ends, strict=True), first):
            self.lines[number] += f" {start.replace(' ', ' [')}, %{before}], [{end.split()[1]}, %{self.label}]"
        self.lines.append(
            f"br {self.do('i1', f'icmp slt {ends[0]}, {args[0].split()[1]}')}, label %{top}, label %{top}.end"
        )
        self.start(f"{top}.end")
        return ends[1:]

    def function(self, name, type, args, predicate):
        bare = ", ".join([args[0], *(each.split()[1] for each in args[1:])])
        if name in PLAIN or predicate:
            return self.do(type, f"{name[-1]}cmp {predicate} {bare}" if predicate else f"{PLAIN[name]} {bare}")
        if name == "from_half":
            return self.cast(self.cast(self.cast(args[0], "i16", "trunc"), "half"), type, "fpext")
        if name == "to_half":
            return self.cast(self.cast(self.cast(args[0], "half", "fptrunc"), "i16"), type, "zext")
        if name == "mulhi":
            a, b = (self.cast(each, "i64", "zext") for each in args)
            return self.cast(self.do("i64", f"lshr {self.do('i64', f'mul {a}, {b.split()[1]}')}, 32"), type, "trunc")
        if name in ("bitcast", "sitofp", "uitofp", "fptosi"):
            return self.cast(args[0], type, name)
        suffix = type.replace("float", "f32")
        return self.do(
            type,
            f"select {', '.join(args)}"
            if name == "select"
            else f"call {type} @llvm.{CALLS.get(name, name)}.{suffix}({', '.join(args)})",
        )

    def op(self, op, args):
        name, settings = op.name.partition(".")[2], settings_of(op)
        type = str(op.results[0].type).replace("f32", "float") if op.results else ""
        if name == "constant":
            value = settings["value"]
            return [f"{type} {f'0x{np.float64(value).view(np.uint64):016X}' if type == 'float' else int(value)}"]
        if name in ("id", "block_id"):
            return [self.do("i32", f"call i32 @llvm.amdgcn.{'workitem' if name == 'id' else 'workgroup'}.id.x()")]
        if name == "shared":
            self.globals.append(
                f"@s{len(self.globals)} = addrspace(3) global [{spec_of(op.results[0]).size} x i32] poison, align 16"
            )
            return [f"ptr addrspace(3) @s{len(self.globals) - 1}"]
        if name == "barrier":
            self.lines += [FENCE.format("release"), "call void @llvm.amdgcn.s.barrier()", FENCE.format("acquire")]
            return []
        if name in ("load", "store"):
            return self.access(op, args, settings)
        if name in ("loop", "matrix"):
            return self.loop(op, args) if name == "loop" else self.matrix(op, args, settings["unit"])
        return [
            self.shuffle(*args, settings["xor"])
            if name == "shuffle"
            else self.function(name, type, args, settings.get("predicate"))
        ]

    def block(self, body):
        *ops, end = body.ops
        for op in ops:
            self.names.update(zip(op.results, self.op(op, [self.names[each] for each in op.operands]), strict=True))
        return [self.names[each] for each in end.operands]


def tool(name, arch, text, *flags):
    command = [f"{name}-22", "-mtriple=amdgcn-amd-amdhsa", f"-mcpu={arch}", *flags]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr[:2000]
    return done.stdout


def cost(arch, assembly):
    code = "\n".join(re.findall(r"^\s+(?:[sv]|ds|global|buffer|scratch)_.*|^\.L\w+:", assembly, re.MULTILINE))
    cycles = re.search(r"Total Cycles: +(\d+)", tool("llvm-mca", arch, code, "-iterations=1"))[1]
    return int(re.search(r"\.vgpr_count\W+(\d+)", assembly)[1]), int(cycles)


def pairs(function, shape, dtype, arch):
    """Our assembly and LLVM's, for each kernel."""
    artifact = tw.compile(function, tuple(torch.zeros(shape, dtype=dtype)), target="amdgpu", arch=arch)._artifact
    with (recipe := artifact.recipe).planned(artifact.module()) as planner:
        for ours, kernel in zip(artifact.image.code, recipe.threads(planner)[0], strict=True):
            optimized = tool("opt", arch, Translation(kernel).text, "-O3", "-disable-loop-unrolling", "-S")
            yield ours.text, tool("llc", arch, optimized, "-O3")


def main():
    header("Kernel", "Chip", "Registers", "LLVM's", "Cycles", "LLVM's")
    for name, case in CASES.items():
        for arch in "gfx942", "gfx1100":
            for ours, theirs in pairs(*case, arch):
                row(
                    name,
                    arch,
                    *(f"{x:,}" for both in zip(cost(arch, ours), cost(arch, theirs), strict=True) for x in both),
                )


if __name__ == "__main__":
    main()
