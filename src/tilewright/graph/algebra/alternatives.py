"""The passes that make an e-graph, and that add an ordinary pass's result to one."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from tilewright.errors import OptionError
from tilewright.graph.algebra.extract import Extraction
from tilewright.ir.equivalence import EGRAPH, Equivalences, inputs_of
from tilewright.ir.functions import entries, returned
from tilewright.ir.passes import GRAPH, PARAMETRIC_GRAPH, PASSES, Pass


class CreateClasses(Pass):
    """Makes each function an e-graph, with a class for each value."""

    name = "create-eclasses"
    takes = EGRAPH

    def apply_to(self, function: func.FuncOp) -> None:
        Equivalences(function)


def add_result_of(ordinary: Pass, function: func.FuncOp) -> None:
    """The pass runs on a copy of the original program. An op that it leaves must still have the same value."""
    graph, copies = Equivalences(function), dict[SSAValue, SSAValue]()
    module = ModuleOp([copy := function.clone(copies)])
    origins = {copies[each]: graph.class_of(each) for op in graph.ops() for each in op.results}
    (extraction := Extraction(copy)).keep(extraction.original)
    ordinary.apply(module)
    changed = entries(module)[0]
    if len(list(module.ops)) > 1 or changed.function_type != function.function_type:
        raise OptionError(f"the pass {ordinary.name} changes functions, so its result is no alternative")
    classes = dict[SSAValue, SSAValue](zip(changed.args, map(graph.class_of, function.args), strict=True))
    for op in list(changed.body.block.ops)[:-1]:
        is_left = op.results and all(each in origins for each in op.results)
        found = [origins[each] for each in op.results] if is_left else []
        if op.results and not (is_left and op.regions):
            added = graph.add_op(op.clone({each: graph.find(classes[each]) for each in inputs_of(op)}))
            for old, new in zip(found, added, strict=False):
                graph.merge(old, new)
            found = added
        classes.update(zip(op.results, found, strict=True))
    for old, new in zip(list(graph.end.operands), returned(changed), strict=True):
        graph.merge(old, classes[new])


class AddAlternatives(Pass):
    """Adds to an e-graph what the pass that is named by `of` would make of the program."""

    name = "add-alternatives"
    takes = EGRAPH
    of: str = "recognise"

    def apply_to(self, function: func.FuncOp) -> None:
        kind = PASSES.get(self.of)
        if kind is None or not {kind.takes, kind.gives} <= {GRAPH, PARAMETRIC_GRAPH}:
            raise OptionError(f"{self.of} is not a pass from TTIR to TTIR")
        try:
            ordinary = kind()
        except TypeError:
            raise OptionError(f"the pass {self.of} needs parameters that only a target can give") from None
        add_result_of(ordinary, function)
