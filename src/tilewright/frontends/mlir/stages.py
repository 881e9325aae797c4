"""Parses the text of one of the compiler's own stages, op for op."""

import re
from functools import cache
from typing import Any

from xdsl.context import Context
from xdsl.dialects import arith, func, get_all_dialects, scf
from xdsl.dialects.builtin import UNKNOWN_LOC, IndexType, MemRefType, ModuleOp, VectorType, i1
from xdsl.ir import Dialect, Operation
from xdsl.parser import Parser
from xdsl.utils.exceptions import DiagnosticException

from tilewright.errors import InvalidIRError
from tilewright.frontends.mlir.parser import Part, Places, parsed, without_comments
from tilewright.ir import block, host, schedule, ttkernel, upstream
from tilewright.ir.diagnostics import diagnostic
from tilewright.ir.functions import functions
from tilewright.ir.parameters.dialect import Param
from tilewright.ir.raja import RAJA
from tilewright.ir.sparse import Sparse
from tilewright.ir.text import TextParser
from tilewright.ir.thread import THREAD
from tilewright.ir.ttcore import TTCore
from tilewright.ir.ttir import TTIR
from tilewright.ir.ttnn import TTNN

_CAST = re.compile(r"arith\.(ext\w+|trunc\w|[su]itofp|fpto[su]i|index_cast\w*|bitcast)")
_UPSTREAM = "builtin func arith math scf cf tensor memref vector linalg affine bufferization equivalence omp"


@cache
def _for_vectors_too(cast: type[Operation]) -> type[Operation]:
    """xDSL's own parser of a cast takes only scalars."""

    def parse(_: type[Operation], parser: Parser) -> Operation:
        operand, _colon = parser.parse_unresolved_operand(), parser.parse_punctuation(":")
        source, _to, target = parser.parse_type(), parser.parse_keyword("to"), parser.parse_type()
        return cast.create(operands=[parser.resolve_operand(operand, source)], result_types=[target])

    return type(cast.__name__, (cast,), {"parse": classmethod(parse)})


class _ShortParallel(scf.ParallelOp):
    @classmethod
    def parse(cls, parser: Parser) -> Any:
        """xDSL reads only the generic form. This is upstream's short one, with no reductions."""
        counters = parser.parse_comma_separated_list(
            Parser.Delimiter.PAREN, lambda: parser.parse_argument(expect_type=False)
        )
        bounds = []
        for word in "=", "to", "step":
            parser.parse_characters(word)
            bounds.append(parser.parse_comma_separated_list(Parser.Delimiter.PAREN, parser.parse_operand))
        body = parser.parse_region([each.resolve(IndexType()) for each in counters])
        if not isinstance(body.block.last_op, scf.ReduceOp):
            body.block.add_op(scf.ReduceOp())
        return scf.ParallelOp(bounds[0], bounds[1], bounds[2], body)


class StageParser(TextParser):
    def __init__(self, context: Context, part: Part) -> None:
        text = without_comments(part.text)
        super().__init__(context, text, part.file)
        self._places = Places(part._replace(text=text))

    def _get_op_by_name(self, name: str) -> type[Operation]:
        op, is_short = super()._get_op_by_name(name), self._current_token.text.startswith("%")
        if op is scf.ParallelOp:
            return _ShortParallel
        return _for_vectors_too(op) if is_short and _CAST.fullmatch(name) else op

    def op_at(self, position: int) -> Operation:
        self._resume_from(position)
        return self.parse_operation()

    def parse_operation(self) -> Operation:
        start, op = self.pos, super().parse_operation()
        if op.location is UNKNOWN_LOC:
            op.location = self._places.location(start)
        if isinstance(op, arith.CmpiOp | arith.CmpfOp) and isinstance(op.lhs.type, VectorType):
            op.results[0]._type = VectorType(i1, op.lhs.type.shape)  # xDSL knows only scalar comparisons
        return op


def _verify(module: ModuleOp) -> None:
    """Leaves out what xDSL is wrong about: ops on vectors, and calls between apply-schedule and bufferize."""
    has_buffers = any(isinstance(each.type, MemRefType) for function in functions(module) for each in function.args)
    for op in module.walk():
        on_vectors = any(isinstance(type, VectorType) for type in (*op.operand_types, *op.result_types))
        if not on_vectors and not (has_buffers and isinstance(op, func.CallOp)):
            try:
                op.verify(verify_nested_ops=False)
            except DiagnosticException as error:
                raise diagnostic(InvalidIRError, op.location, f"{op.name}: {str(error).splitlines()[0]}") from None


def parse_stage(part: Part) -> ModuleOp:
    context, dialects, parsers = Context(), get_all_dialects(), list[Parser]()
    own = schedule.Schedule, block.BLOCK, THREAD, RAJA, Param, TTIR, TTCore, host.Host, Sparse, TTNN, ttkernel.dialect()
    others = Dialect("others", [*upstream.MISSING, host.CheckedIndices, host.DecodeAttention])
    for dialect in (*(dialects[each]() for each in _UPSTREAM.split()), *own, others):
        context.load_dialect(dialect)

    def read() -> ModuleOp:
        parsers.append(StageParser(context, part))
        _verify(module := parsers[0].parse_module())
        return module

    return parsed(part, read, lambda: parsers[0].pos if parsers else 0)
