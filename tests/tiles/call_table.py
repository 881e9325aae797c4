"""Writes docs/kernel-calls.md from the dialect."""

from pathlib import Path

from tilewright.ir.metalium_calls import GROUPS

PAGE = Path(__file__).parents[2] / "docs" / "kernel-calls.md"
HEAD = """# The calls of a kernel

This is the reference for writers of [tile kernels](kernels.md): the functions of `tilewright.kernels` that
[a thread](kernels.md#threads) can call. `a`, `b`, `cb` and `out` are circular buffers, `tile` is an index from a
buffer's front, and `dst` is a tile's index in Dst, the destination registers. If a call lists several of the compute
threads (unpack, math and pack), write it once, and each does its part. `python tests/tiles/call_table.py` writes this
page.
"""


def _signature(op):
    spelled = (" or ".join(map(repr, each.choices)) or each.name + "=None" * bool(each.arity) for each in op.PARAMETERS)
    return f"`{op.word()}({', '.join(spelled)})`"


def current_page():
    lines = [HEAD]
    for heading, ops in GROUPS.items():
        lines += [f"## {heading}", "", "| Call | Threads | Meaning |", "| --- | --- | --- |"]
        lines += [f"| {_signature(op)} | {', '.join(op.THREADS)} | {op.SUMMARY} |" for op in ops if op.SUMMARY]
        if inits := [_signature(op) for op in ops if not op.SUMMARY]:
            lines += ["", f"The inits are {', '.join(inits)}."]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(current_page())
