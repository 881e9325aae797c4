"""The rules that every nest and flow obeys. Code is generated on trust, so a gap in a lowering must stop here.

Where sizes come at run time, it goes by the example's.
"""

import math

from tilewright.errors import InvalidIRError
from tilewright.ir.diagnostics import diagnostic
from tilewright.loops.affine import VAR
from tilewright.loops.expr import GUARD, LOAD, POSITION, Access, unguarded_loads, walk
from tilewright.loops.nest import COMBINERS, Call, Flow, Nest
from tilewright.loops.sizes import in_example


def _is_within(access: Access) -> bool:
    low, high = access.offset.bounds
    sizes = zip((index.bounds for index in access.indices), access.array.shape, strict=True)
    ranges = ((low, high), access.array.size), *sizes
    return all(in_example(least) >= 0 and in_example(n - most) > 0 for (least, most), n in ranges)


def _nest_problem(nest: Nest) -> str | None:
    if nest.body.dtype is not nest.result.dtype or in_example(math.prod(nest.shape) - nest.result.size):
        return "has a result that does not fit its body and its loops"
    if nest.combiner not in (COMBINERS if nest.reduction else [None]):
        return f"cannot fold a reduction of {list(nest.reduction)} with {nest.combiner}"
    loops = set(enumerate(nest.extents))
    for expr in walk(nest.body):
        if expr.dtype.kind == "unsigned":
            return "has an unsigned type, where only the ops may have a sign"
        indices = expr.data.indices if expr.op == LOAD else [expr.data] if expr.op in (POSITION, GUARD) else []
        atoms = (atom for index in indices for each in index.sums() for atom, _ in each.terms)
        if any(kind == VAR and (of, by) not in loops for kind, of, by in atoms):
            return "uses a variable that is not one of its loops"
    for load in unguarded_loads(nest.body) if nest.result.size else ():  # a guard is the proof for those under it
        if not _is_within(load.data):
            return f"would read outside an operand of shape {list(load.data.array.shape)}"
    return None


def _call_problem(call: Call) -> str | None:
    fits = all(start >= 0 and in_example(storage.size - start - size) >= 0 for storage, start, size in call.operands)
    return None if fits else "passes more of an operand than there is"


def verify(flow: Flow) -> None:
    defined = {array.storage for array in flow.arguments} | set(flow.constants)
    for step in flow.steps:
        problem = _nest_problem(step) if isinstance(step, Nest) else _call_problem(step)
        if any(storage.size and storage not in defined for storage in step.reads):
            problem = "reads a value that nothing has defined"
        if not defined.isdisjoint(step.writes):
            problem = "defines a value a second time"
        if problem:
            raise diagnostic(InvalidIRError, step.location, f"a loop nest {problem}")
        defined.update(step.writes)
    if any(array.size and array.storage not in defined for array in flow.results):
        raise InvalidIRError("a function of loop nests returns a value that nothing has defined")
