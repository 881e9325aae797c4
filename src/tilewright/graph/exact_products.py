"""The pass that tells a formula's own products from a model's, which may be rounded for speed."""

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue

from tilewright.ir import host, ttir
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass

_PRODUCTS = ttir.Matmul, ttir.Linear, ttir.Conv2d, ttir.Conv3d, host.WeightGradient
_EXACT = "tilewright.exact"


def may_round(op: Operation) -> bool:
    return isinstance(op, _PRODUCTS) and _EXACT not in op.attributes


class MarkExactProducts(Pass):
    """Keeps TensorFloat-32 from a product with a fixed table, such as a Fourier transform's."""

    name = "mark-exact-products"
    takes = PARAMETRIC_GRAPH

    def apply(self, module: ModuleOp) -> None:
        fixed = set[SSAValue]()
        for op in module.walk():
            if fixed.issuperset(op.operands) and not op.regions:
                fixed.update(op.results)
            if isinstance(op, _PRODUCTS) and not fixed.isdisjoint(op.operands[:2]):
                op.attributes[_EXACT] = UnitAttr()
