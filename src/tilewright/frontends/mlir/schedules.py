"""Reads the schedules in a text: all that ``--emit schedule`` printed, or only some of its sequences."""

import os
import re

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp

from tilewright.errors import InvalidIRError
from tilewright.frontends.mlir.parser import Part, parsed, without_comments
from tilewright.frontends.mlir.program import decode_text, read_text
from tilewright.frontends.mlir.stages import StageParser
from tilewright.ir import schedule
from tilewright.ir.diagnostics import diagnostic, remember_source
from tilewright.ir.parameters.dialect import Define, Param

_START = re.compile(r'(?:^|(?<=[{}]))[^\S\n]*+("?(?:schedule\.[a-z]|param\.define))', re.MULTILINE)


def schedule_text(source: str | os.PathLike[str]) -> tuple[str, str]:
    """The text, and the name that diagnostics give it."""
    if isinstance(source, str) and ("schedule.sequence" in source or "\n" in source):
        return decode_text(source, "<schedule>"), "<schedule>"
    return read_text(source)


def read_schedules(text: str, name: str) -> dict[str, schedule.Sequence]:
    """By fingerprint. The kernels around them are only there to be read by people, and are skipped."""
    remember_source(name, text)
    part, plain, context, parsers = Part(text, name), without_comments(text), Context(), list[StageParser]()
    context.load_dialect(Builtin)
    context.load_dialect(schedule.Schedule)
    context.load_dialect(Param)

    def read() -> ModuleOp:
        ops, position = [], 0
        while found := _START.search(plain, position):
            parsers[:] = parsers or [StageParser(context, part)]
            ops.append(parsers[0].op_at(found.start(1)))
            position = len(plain[: parsers[0].pos].rstrip())
        return ModuleOp(ops)

    sequences: dict[str, schedule.Sequence] = {}
    ops = list(parsed(part, read, lambda: parsers[0].pos if parsers else 0).ops)
    symbols = [op for op in ops if isinstance(op, Define)]
    for op in (op for op in ops if op not in symbols):
        if not isinstance(op, schedule.Sequence) or len(op.regions) != 1 or len(op.regions[0].blocks) != 1:
            raise diagnostic(InvalidIRError, op.location, f"{op.name} must be inside a schedule.sequence of one block")
        if not op.fingerprint:
            raise diagnostic(InvalidIRError, op.location, f"{op.name} needs the fingerprint that it was printed with")
        op.body.block.add_ops([symbol.clone() for symbol in symbols])  # a sequence is stored on its own
        if not sequences.setdefault(op.fingerprint, op).body.is_structurally_equivalent(op.body):
            raise diagnostic(InvalidIRError, op.location, f"{op.name} is a second schedule for {op.fingerprint}")
    if not sequences:
        raise InvalidIRError(f"{name} has no schedule.sequence; `tilewright compile --emit schedule` prints them")
    return sequences
