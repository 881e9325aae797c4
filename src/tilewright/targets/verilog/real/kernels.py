"""The real dialect: a model as kernels, each with an optional fold and one formula around it.

Formulas are the nests' own expressions, with the ops named here. Their floats are f64, which stands for a real number,
until each value gets a format in its place.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from xdsl import irdl
from xdsl.dialects import func
from xdsl.dialects.builtin import LocationAttr, ModuleOp
from xdsl.ir import Block

from tilewright.dtypes import F64, DType, Shape
from tilewright.errors import InvalidIRError
from tilewright.ir.definition import OpaqueBody, PythonValue
from tilewright.ir.functions import MAIN, make_function
from tilewright.ir.passes import Level
from tilewright.loops.expr import GUARD, LOAD, Array, Expr, Storage, affines, walk
from tilewright.loops.nest import Nest
from tilewright.runtime.arrays import Array as Values
from tilewright.targets.verilog.formats import Fixed, Float, Integer, Word

#: These round their result. A sum holds how many factors each of its terms has, and a function holds its formula.
ADD, MUL, FMA, SUM, DIV, SQRT, FUNCTION, CONVERT = ROUNDING = tuple(
    f"real.{name}" for name in ("add", "mul", "fma", "sum", "div", "sqrt", "function", "convert")
)
NEG, ABS, MAX, MIN, COMPARE = (f"real.{name}" for name in ("neg", "abs", "max", "min", "compare"))
#: The result of a kernel's fold, and the variable of a function.
TOTAL, ARGUMENT = "real.total", "real.argument"
SELECT = "arith.select"
_OPERANDS = {ADD: 2, MUL: 2, FMA: 3, DIV: 2, MAX: 2, MIN: 2, COMPARE: 2, TOTAL: 0}
_OPERANDS |= dict.fromkeys((SQRT, FUNCTION, CONVERT, NEG, ABS), 1)


class Fold(NamedTuple):
    #: `SUM`, or an op of two operands.
    combiner: str
    #: Its variables follow the result's.
    extents: Shape
    #: Of each term. Only a sum's may be two.
    factors: tuple[Expr, ...]
    #: One more term of a sum, such as a bias.
    start: Expr | None = None
    #: As for an `Accumulator`, once there are formats.
    precision: int = 0


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    location: LocationAttr
    result: Array
    body: Expr
    fold: Fold | None

    @property
    def extents(self) -> Shape:
        return (*self.result.shape, *(self.fold.extents if self.fold else ()))

    @property
    def roots(self) -> list[Expr]:
        fold = self.fold
        return [*(fold.factors if fold else ()), *([fold.start] if fold and fold.start else ()), self.body]

    @property
    def total(self) -> Expr:
        return next(each for each in walk(self.body) if each.op == TOTAL)

    @property
    def reads(self) -> list[Storage]:
        return list(dict.fromkeys(x.data.array.storage for root in self.roots for x in walk(root) if x.op == LOAD))


class Tensor(NamedTuple):
    name: str
    #: For floats, the format that the options ask for.
    wanted: Float | Fixed | Word
    #: For a *coefficient*, which is anything that no input changes.
    values: Values | None = None


@dataclass(frozen=True, eq=False)
class Formulas:
    """For one *item*: as small a part of the batch as can be worked out alone."""

    items: int
    #: Those that it reads, by their positions among the function's arguments.
    inputs: Mapping[int, Storage]
    kernels: Sequence[Kernel]
    outputs: Sequence[Storage]
    tensors: Mapping[Storage, Tensor]
    #: The same as ordinary nests in f64, and each tensor's storage in those.
    exact: Sequence[Nest]
    twins: Mapping[Storage, Storage] = field(default_factory=dict)


def is_real(dtype: Any) -> bool:
    return dtype is F64 or isinstance(dtype, Float | Fixed)


def _problems(formulas: Formulas, kernel: Kernel, defined: set[Storage]) -> Iterator[str]:
    has_formats = not isinstance(kernel.result.dtype, DType)
    if kernel.body.dtype != kernel.result.dtype:
        yield f"stores {kernel.body.dtype} in a tensor of {kernel.result.dtype}"
    for root in kernel.roots:
        loops = len(kernel.extents if root in (kernel.fold.factors if kernel.fold else ()) else kernel.result.shape)
        if any(variable >= loops for index in affines(root) for variable in index.variables):
            yield "uses a loop that it does not have"
        for x in walk(root):
            count = sum(x.data[0]) if x.op == SUM else _OPERANDS.get(x.op, len(x.args))
            if has_formats != isinstance(x.dtype, Float | Fixed | Integer):
                yield f"has {x.op} of {x.dtype}, where all values or none must have formats"
            elif len(x.args) != count or (
                x.op in _OPERANDS and x.op != CONVERT and not all(is_real(a.dtype) for a in x.args)
            ):
                yield f"has {x.op} with other than {count} real operands"
            elif x.op in (SELECT, GUARD) and {each.dtype for each in x.args[-2:]} != {x.dtype}:
                yield "chooses between values of different types"
            elif x.op == LOAD and x.data.array.storage not in defined:
                yield "reads a tensor that nothing has made"
            elif x.op == TOTAL and not kernel.fold:
                yield "uses the total of a fold that it does not have"


def verify(formulas: Formulas) -> None:
    defined = {*formulas.inputs.values(), *(x for x, each in formulas.tensors.items() if each.values is not None)}
    for kernel in formulas.kernels:
        for problem in _problems(formulas, kernel, defined):
            raise InvalidIRError(f"the kernel {kernel.name} {problem}")
        defined.add(kernel.result.storage)
    if not {kernel.result.storage for kernel in formulas.kernels}.issuperset(formulas.outputs):
        raise InvalidIRError("a result is made by no kernel")


@irdl.irdl_op_definition
class FormulasOp(OpaqueBody):
    name = "real.formulas"
    PRINTED_AS: ClassVar[str] = "real.kernel"
    formulas = irdl.prop_def(PythonValue)

    def verify_(self) -> None:
        verify(self.formulas.data)

    def as_ops(self) -> func.FuncOp:
        from tilewright.targets.verilog.real.printing import as_function

        return as_function(self.formulas.data)


REAL = Level("real formulas", "real")


def hold(module: ModuleOp, formulas: Formulas) -> None:
    """In the place of all that the module has."""
    module.body.detach_block(0)
    body = Block([FormulasOp.create(properties={"formulas": PythonValue(formulas)})])
    module.body.add_block(Block([make_function(MAIN, body, [], public=True)]))


def formulas_in(module: ModuleOp) -> Formulas:
    return next(op.formulas.data for op in module.walk() if isinstance(op, FormulasOp))  # type: ignore[no-any-return]


def terms_of(x: Expr, operands: Sequence[Any] | None = None) -> list[Sequence[Any]]:
    """The factors of each term of a product or a sum; or what stands for them among ``operands``."""
    counts, rest = x.data[0] if x.op == SUM else {ADD: (1, 1), FMA: (2, 1)}.get(x.op, (2,)), iter(operands or x.args)
    return [tuple(next(rest) for _ in range(count)) for count in counts]
