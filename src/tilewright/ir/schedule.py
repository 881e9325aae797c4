"""The schedule dialect: transform ops that say how a kernel's linalg ops become loops, and the knobs that they take.

A kernel's *stages* are its linalg ops, numbered in order. They share their leading dimensions. A transform with no
``stage`` applies to those shared dimensions, and every stage then runs inside the loops that it makes.
"""

from collections.abc import Iterable, Mapping

from xdsl import irdl
from xdsl.dialects.builtin import StringAttr, SymbolRefAttr
from xdsl.ir import Block, Dialect, Operation, Region
from xdsl.traits import NoTerminator

from tilewright.ir.definition import INT64, INT64_ARRAY, TEXT, Setting, TableOp, decode
from tilewright.ir.keywords import define_with_keywords
from tilewright.ir.parameters.dialect import EXPRESSION

#: A number or a list of them, or the text of an expression that gives one.
FORMULA = Setting(lambda value: {str: EXPRESSION, int: INT64}.get(type(value), INT64_ARRAY).encode(value))


@irdl.irdl_op_definition
class Sequence(irdl.IRDLOperation):
    """The knobs, constraints and transforms of one kernel, in order. Its ``fingerprint`` says which kernel."""

    name = "schedule.sequence"
    kernel = irdl.prop_def(SymbolRefAttr)
    body = irdl.region_def("single_block")
    traits = irdl.traits_def(NoTerminator())
    assembly_format = "$kernel attr-dict-with-keyword $body"

    @classmethod
    def of(cls, kernel: str, ops: Iterable[Operation], **labels: str) -> "Sequence":
        attributes = {key: StringAttr(text) for key, text in labels.items()}
        return cls.create(
            properties={"kernel": SymbolRefAttr(kernel)}, attributes=attributes, regions=[Region(Block(list(ops)))]
        )

    @property
    def fingerprint(self) -> str:
        return str(decode(self.attributes["fingerprint"])) if "fingerprint" in self.attributes else ""


#: Schedules that take the place of the defaults, by their kernels' fingerprints.
Chosen = Mapping[str, Sequence]


def _op(name: str, /, **settings: Setting) -> type[TableOp]:
    return define_with_keywords(f"schedule.{name}", **settings)


# A number that the ops after it may use in their formulas. Tuning tries its other `choices`.
Knob = _op("knob", name=TEXT, value=INT64, choices=INT64_ARRAY(()))
# A schedule whose knobs make the formula false is refused, and tuning never compiles one.
Constraint = _op("constraint", holds=EXPRESSION, because=TEXT(""))
# A contraction's right operand is laid out in panels of so many columns.
Pack = _op("pack", stage=INT64, width=FORMULA)
# A loop over tiles of `size`, inside the loops made so far. Each tile of a reduction is summed apart, which keeps long
# sums accurate.
Tile = _op("tile", stage=INT64(None), dim=INT64, size=FORMULA)
# The outermost `loops` shared loops become tasks for the threads.
Parallelize = _op("parallelize", loops=FORMULA)
# The order of a stage's innermost loops, one for each of its dimensions; or of the shared loops made so far.
Interchange = _op("interchange", stage=INT64(None), order=FORMULA)
# A stage's innermost loop over `dim` takes `width` points at a time, as lanes of a vector.
Vectorize = _op("vectorize", stage=INT64, dim=INT64, width=FORMULA)
# A stage's innermost loop over `dim` takes `factor` points at a time. For a parallel dimension the copies are
# jammed into the loops within, where they share loads and keep one accumulator each.
Unroll = _op("unroll", stage=INT64, dim=INT64, factor=FORMULA)
# While a contraction works, it fetches what comes next: the next stretch of its `right` operand, and the `later`
# stages' operands and result. With `ahead`, it fetches the right operand just so many terms before it reads them.
Prefetch = _op("prefetch", stage=INT64, right=FORMULA(1), later=FORMULA(0), ahead=FORMULA(0))
# The kernel treats denormal numbers as zero.
FlushDenormals = _op("flush_denormals")
# On a GPU: how many of its blocks a multiprocessor should hold at once, and the warps of each. 0 leaves either open.
Occupy = _op("occupy", blocks=FORMULA(0), warps=FORMULA(0))

Schedule = Dialect(
    "schedule",
    [
        Sequence,
        Knob,
        Constraint,
        Pack,
        Tile,
        Parallelize,
        Interchange,
        Vectorize,
        Unroll,
        Prefetch,
        FlushDenormals,
        Occupy,
    ],
)
