"""What a call must know of a module of kernels, as plain data."""

from xdsl.dialects import func

from tilewright.dtypes import Size, Spec
from tilewright.ir.definition import decode
from tilewright.ir.parameters.assumptions import if_any, in_force
from tilewright.ir.parameters.sizes import expression_of, is_symbolic
from tilewright.ir.types import spec_of
from tilewright.loops.kernel import BYTES, EXTENTS, FINGERPRINT, FLOPS
from tilewright.loops.sizes import in_example
from tilewright.targets.sizes import Shapes
from tilewright.targets.timing import KernelFacts


def formula_text(size: Size) -> str:
    return expression_of(size).text


def in_example_specs(specs: list[Spec]) -> list[Spec]:
    return [Spec(tuple(map(in_example, shape)), dtype) for shape, dtype in specs]


def shapes_of(arguments: list[Spec], results: list[Spec]) -> Shapes | None:
    """None if all sizes are fixed. It has the assumptions that have been made so far."""
    if not if_any():
        return None
    shapes = ([[*map(formula_text, x.shape)] * is_symbolic(x.shape) for x in specs] for specs in (arguments, results))
    return Shapes(list(in_force().ranges), [each.text for each in in_force().conditions], *shapes)


def facts_of(kernel: func.FuncOp) -> KernelFacts:
    facts = {key: decode(value) for key, value in kernel.attributes.items()}
    moved = facts.get(BYTES) or sum(spec_of(argument).bytes for argument in kernel.args)
    numbers = in_example(facts.get(FLOPS, 0)), in_example(moved)
    return KernelFacts(kernel.sym_name.data, facts.get(FINGERPRINT, ""), facts.get(EXTENTS, ""), *numbers)
