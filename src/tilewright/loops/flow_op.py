"""Keeps a `Flow` in a module as it is, so that nests go from pass to pass without being written out as linalg."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from xdsl import irdl
from xdsl.dialects import func
from xdsl.ir import Attribute, Block, Operation

from tilewright.ir.definition import OpaqueBody, PythonValue
from tilewright.ir.functions import is_entry, is_routine, make_function, tags_of
from tilewright.ir.passes import Level
from tilewright.loops.calls import array_type, read_calls
from tilewright.loops.nest import Flow
from tilewright.loops.verify import verify


@irdl.irdl_op_definition
class FlowOp(OpaqueBody):
    name = "nests.flow"
    PRINTED_AS: ClassVar[str] = "linalg.generic"
    inputs = irdl.var_operand_def()
    outputs = irdl.var_result_def()
    flow = irdl.prop_def(PythonValue)

    def verify_(self) -> None:
        verify(self.flow.data)

    def as_ops(self) -> func.FuncOp:
        from tilewright.loops.print_linalg import as_linalg  # xDSL's linalg is slow to import

        own = self.parent_op()
        assert isinstance(own, func.FuncOp)
        function = as_linalg(self.flow.data, own.sym_name.data, public=is_entry(own), tags=tags_of(own))
        function.attributes, function.location = own.attributes, own.location
        return function


def flow_function(
    flow: Flow, name: str, *, public: bool = False, tags: Sequence[Mapping[str, Attribute]] = ()
) -> func.FuncOp:
    block = Block(arg_types=map(array_type, flow.arguments))
    types = list(map(array_type, flow.results))
    block.add_op(op := FlowOp.create(operands=block.args, result_types=types, properties={"flow": PythonValue(flow)}))
    op.location = next((nest.location for nest in flow.nests), op.location)
    return make_function(name, block, op.results, public=public, tags=tags)


def flow_of(function: func.FuncOp) -> Flow:
    """For a function of nests, or one that only calls others."""
    first = function.body.block.first_op
    return first.flow.data if isinstance(first, FlowOp) else read_calls(function)


def _is_unfused(op: Operation) -> bool:
    return isinstance(op, FlowOp) and isinstance(owner := op.parent_op(), func.FuncOp) and is_routine(owner)


#: A procedure is written as loops over buffers from the start.
NESTS = Level("loop nests", "nests param block vector tensor bufferization arith math cf scf memref", is_formal=True)
KERNELS = Level("fused loop nests", NESTS.dialects, _is_unfused, is_formal=True)
SCHEDULED_KERNELS = Level(KERNELS.name, f"schedule {NESTS.dialects}", _is_unfused, is_formal=True)
