"""Gives a kernel's flat buffers their dimensions back, so that its code reads ``x(row, column)``."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import count
from typing import Any

from xdsl.dialects import arith, func, memref, vector
from xdsl.dialects.builtin import DYNAMIC_INDEX, ArrayAttr, DictionaryAttr, MemRefType, ModuleOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from tilewright.dtypes import INDEX, Shape, Size, strides_of
from tilewright.ir.definition import INT64, TEXT, decode
from tilewright.ir.functions import MAIN, functions
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.passes import Pass
from tilewright.loops.affine import Affine, unflatten, variables
from tilewright.loops.bufferize import Bufferize
from tilewright.loops.code import Code
from tilewright.loops.expr import Access, loads
from tilewright.loops.flow_op import SCHEDULED_KERNELS
from tilewright.loops.kernel import FusedKernel, kernel_of
from tilewright.loops.nest import Nest, contraction
from tilewright.loops.scopes import remove_unused
from tilewright.targets.cpp.polynomials import Polynomial, Polynomials, collect_terms

#: On a kernel: the size of each dimension by its name, and the names of each buffer's.
_SIZES, _SHAPES = "tilewright.dimensions", "tilewright.shapes"
#: On a ``memref.reinterpret_cast``: the names of its dimensions.
DIMS = "tilewright.dims"
#: For each op that may go through a view: the position of its buffer, which its indices follow.
BUFFER_POSITIONS: dict[type[Operation], int] = {memref.LoadOp: 0, vector.LoadOp: 0, vector.MaskedLoadOp: 0}
BUFFER_POSITIONS |= {memref.StoreOp: 1, vector.StoreOp: 1, vector.MaskedStoreOp: 0}
_PARALLEL, _REDUCED = ("columns", "rows", "planes", "blocks"), ("terms", "taps", "lines", "layers")


def texts(words: Sequence[str]) -> Attribute:
    return ArrayAttr(map(TEXT.encode, words))


def reached_from(module: ModuleOp, name: str = MAIN) -> list[func.FuncOp]:
    """A function and all that it calls, each after those that it calls."""
    named, found = {each.sym_name.data: each for each in functions(module)}, dict[str, func.FuncOp]()

    def visit(name: str) -> None:
        for op in named[name].walk():
            if isinstance(op, func.CallOp) and op.callee.string_value() not in found:
                visit(op.callee.string_value())
        found[name] = named[name]

    if name in named:
        visit(name)
    return list(found.values())


def _shape(accesses: Sequence[Access]) -> Shape:
    """The first one's, less any dimension whose stride is not fixed or whose index some access runs over."""
    size, shape = accesses[0].array.size, accesses[0].array.shape
    strides = sorted({x for x in strides_of(shape) if not is_symbolic(x)} - {0, 1}, reverse=True)
    strides = [x for x in strides if is_symbolic(size) or (x < size and size % x == 0)]

    def separates(offset: Affine, stride: int) -> bool:
        below = Affine(offset.constant % stride, tuple(t for t in offset.terms if is_symbolic(t[1]) or t[1] % stride))
        return not is_symbolic(below.bounds) and below.bounds[0] >= 0 and below.bounds[1] < stride

    kept = [x for x in strides if all(not is_symbolic(a.offset.constant) and separates(a.offset, x) for a in accesses)]
    return tuple(outer // inner for outer, inner in zip([size, *kept], [*kept, 1], strict=True))


def _word(nest: Nest, index: Affine, size: Size) -> str | None:
    """For a dimension that one of the nest's loops runs through."""
    for dim, loop in enumerate(variables(nest.extents)):
        if index == loop and size == nest.extents[dim]:
            words, last = (_PARALLEL, len(nest.shape)) if dim < len(nest.shape) else (_REDUCED, len(nest.extents))
            return words[min(last - 1 - dim, len(words) - 1)]
    return None


def _describe(kernel: FusedKernel) -> tuple[dict[str, Size], list[list[str]]]:
    last, sizes, shapes = kernel.stages[-1], dict[str, Size](), list[list[str]]()
    seen = [(nest, load) for nest in kernel.stages for load in loads(nest.body)]
    seen.append((last, last.result.at(*variables(last.shape))))
    for array in (*kernel.arguments, kernel.result):
        own = [(nest, load) for nest, load in seen if load.data.array.storage is array.storage]
        accesses = [load.data for _, load in own]
        shape = _shape(accesses) if own and not any(load.args for _, load in own) else ()
        shapes.append(names := list[str]())
        for index, size in zip(unflatten(accesses[0].offset, shape), shape, strict=True) if len(shape) > 1 else ():
            is_packed = (
                own[0][0].panel and own[0][1] is getattr(contraction(own[0][0]), "right", None) and not index.is_linear
            )
            word = _word(own[0][0], index, size) or ("extent" if not is_packed else "width" if names else "panels")
            spellings = (f"{word}_{number}" if number > 1 else word for number in count(1))
            names.append(next(each for each in spellings if sizes.setdefault(each, size) == size))
    return sizes, shapes


class NameDimensions(Pass):
    """Notes on each kernel the dimensions of its operands, which its loops will no longer show."""

    name = "name-dimensions"
    takes = SCHEDULED_KERNELS._replace(is_formal=True)

    def apply(self, module: ModuleOp) -> None:
        for function in functions(module):
            if kernel := kernel_of(function):
                sizes, shapes = _describe(kernel)
                function.attributes[_SIZES] = DictionaryAttr({name: INT64.of(size) for name, size in sizes.items()})
                function.attributes[_SHAPES] = ArrayAttr(map(texts, shapes))


def accesses_of(buffer: SSAValue) -> Iterator[tuple[Operation, int]]:
    """Each load and store of it, with the buffer's position."""
    return iter([(x.operation, x.index) for x in buffer.uses if BUFFER_POSITIONS.get(type(x.operation)) == x.index])


def built_before(op: Operation, build: Any) -> Any:
    """What ``build(code)`` gives. Its ops go in front of that one."""
    assert op.parent
    result = build(Code(block := Block()))
    op.parent.insert_ops_before([block.detach_op(each) for each in list(block.ops)], op)
    return result


def take_body(loop: Any, end: Operation) -> Region:
    """Out of the loop, and with that op in the place of its terminator."""
    body: Any = loop.detach_region(loop.regions[0])
    body.block.erase_op(body.block.last_op)
    body.block.add_op(end)
    return body  # type: ignore[no-any-return]


def _sum(code: Code, polynomial: Polynomial) -> SSAValue:
    def of(op: str, values: Sequence[SSAValue]) -> SSAValue:
        return reduce(lambda a, b: code.apply(op, INDEX, a, b), values)

    terms = [
        of(arith.MuliOp.name, [*factors, *([code.constant(k)] if k != 1 or not factors else [])])
        for factors, k in polynomial.items()
    ]
    return of(arith.AddiOp.name, terms or [code.constant(0)])


def _split(offset: Polynomial, strides: Shape) -> Iterator[Polynomial]:
    for stride in strides:
        whole, rest = divmod(offset.get((), 0), stride)
        yield collect_terms([*((x, k // stride) for x, k in offset.items() if x and k % stride == 0), ((), whole)])
        offset = {x: k for x, k in offset.items() if x and k % stride} | {(): rest}


def _add_view(buffer: Any, shape: Shape, names: Sequence[str], polynomials: Polynomials) -> None:
    strides, first = strides_of(shape), buffer.owner.first_op
    sizes = [
        built_before(first, lambda code: code.constant(shape[0])) if is_symbolic(shape[0]) else shape[0],
        *shape[1:],
    ]
    type = MemRefType(buffer.type.element_type, [each if isinstance(each, int) else DYNAMIC_INDEX for each in sizes])
    view = memref.ReinterpretCastOp.from_dynamic(buffer, [0], sizes, strides, type)
    view.attributes[DIMS] = texts(names)
    buffer.owner.insert_op_before(view, first)
    for op, place in accesses_of(buffer):
        parts = list(_split(polynomials(op.operands[place + 1]), strides))
        indices = built_before(op, lambda code, parts=parts: [_sum(code, each) for each in parts])
        op.operands = [*op.operands[:place], view.result, *indices, *op.operands[place + 2 :]]


def flatten_accesses(view: SSAValue, buffer: SSAValue, sizes: Sequence[SSAValue]) -> None:
    """Sends the loads and stores of a view to its flat buffer."""
    for op, place in accesses_of(view):
        first, *others = op.operands[place + 1 :][: len(sizes)]

        def offset(code: Code, total: SSAValue = first, others: Sequence[SSAValue] = others) -> SSAValue:
            for size, index in zip(sizes[1:], others, strict=True):
                total = code.apply(arith.AddiOp.name, INDEX, code.apply(arith.MuliOp.name, INDEX, total, size), index)
            return total

        op.operands = [*op.operands[:place], buffer, built_before(op, offset), *op.operands[place + 1 + len(sizes) :]]


class AddViews(Pass):
    """Has the main function's kernels load and store through views with the dimensions that were noted."""

    name = "add-views"
    takes = Bufferize.gives

    def apply(self, module: ModuleOp) -> None:
        for function in (each for each in reached_from(module) if _SHAPES in each.attributes):
            sizes = {name: decode(size) for name, size in decode(function.attributes.pop(_SIZES)).items()}
            polynomials = Polynomials()
            for buffer, names in zip(function.args, decode(function.attributes.pop(_SHAPES)), strict=True):
                if names:
                    _add_view(buffer, tuple(sizes[name] for name in names), names, polynomials)
            remove_unused(function.body.block)
