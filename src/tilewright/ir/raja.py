"""The raja dialect: the parts of RAJA, the portability library, that a kernel is made of."""

from xdsl import irdl
from xdsl.ir import Dialect, ParametrizedAttribute, TypeAttribute
from xdsl.traits import IsTerminator

from tilewright.ir.definition import define_loosely

#: An execution policy. Which of RAJA's own each stands for is chosen when the C++ is built.
TASKS, ONE_TASK = "tasks", "one_task"


def _type(name: str) -> type[ParametrizedAttribute]:
    return irdl.irdl_attr_definition(
        type(name.title(), (ParametrizedAttribute, TypeAttribute), {"name": f"raja.{name}"})
    )


@irdl.irdl_op_definition
class Yield(irdl.IRDLOperation):
    name = "raja.yield"
    traits = irdl.traits_def(IsTerminator())


SegmentType, LayoutType, ReducerType = map(_type, ("segment", "layout", "reducer"))

# The indices from the first operand up to the second.
Range = define_loosely("raja.range")
# A row-major layout. It takes the size of each dimension, and `dims` names them.
Layout = define_loosely("raja.layout", "dims")
# Takes a flat buffer and a layout. Gives a memref of the layout's rank, which loads and stores take.
View = define_loosely("raja.view")
# Runs its body for each index of a segment, in any order and perhaps at once. A kernel does so for a nest of them.
Forall, Kernel = define_loosely("raja.forall", "policy"), define_loosely("raja.kernel", "policy")
# Takes a first value. Its `kind` is max, min or sum.
Reducer = define_loosely("raja.reducer", "kind")
# Takes a reducer and a value, within a loop; and after the loop, gives the reducer's result.
Reduce, Get = define_loosely("raja.reduce"), define_loosely("raja.get")

RAJA = Dialect(
    "raja", [Range, Layout, View, Forall, Kernel, Yield, Reducer, Reduce, Get], [SegmentType, LayoutType, ReducerType]
)
