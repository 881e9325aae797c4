"""The CPU's pipeline, with the passes that make its loops fit to read and turn them into OpenMP's or RAJA's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tilewright.ir.functions import Types, entries, types_of
from tilewright.ir.parameters.assumptions import assuming
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.ir.passes import Compilation, Pass, Stage
from tilewright.loops.apply_schedule import Sink
from tilewright.loops.expr import Expr, rewrite
from tilewright.loops.functions.powers import constant_power
from tilewright.runtime.memory import uncollected
from tilewright.targets.cpp.openmp import ToOpenMP
from tilewright.targets.cpp.raja import FromRaja, ToRaja
from tilewright.targets.cpp.views import AddViews, NameDimensions
from tilewright.targets.cpu.image import Image
from tilewright.targets.cpu.link import Linker
from tilewright.targets.cpu.pipeline import Recipe


def _with_functions_kept(body: Expr, flushes: bool) -> Expr:
    """C++ defines each of them once."""
    return rewrite(body, lambda expr: (expr.op == "math.powf" and constant_power(*expr.args)) or expr)


@dataclass(frozen=True)
class CppRecipe(Recipe):
    options: Any = None

    @property
    def last_stage(self) -> Stage:
        if self.options.target == "raja":
            return Stage("raja", [AddViews(), ToRaja()])
        return Stage("omp", [AddViews(), ToOpenMP(self.options.omp_schedule)])

    def pipeline(self, sink: Sink | None = None) -> list[Stage]:
        *stages, (name, passes) = super().pipeline()
        loops, *others = passes
        loops = replace(loops, expand=_with_functions_kept, joins_vectors=True)  # type: ignore[call-arg]
        return [*stages, Stage(name, [NameDimensions(), loops, *others]), self.last_stage]

    @uncollected()
    def compile(self, module: ModuleOp, after: str = "ttir", types: Types | None = None) -> Image:
        """To our own machine code, which prepares the weights. With ``device="sim"`` it also runs the rest."""
        types, is_raja = types or types_of(entries(module)[0]), self.options.target == "raja"
        back: Sequence[Pass] = [FromRaja(enabled=is_raja)]
        Compilation(module, self.pipeline()).skip_to(after).run_to("raja" if is_raja else "vector").run(*back)
        with assuming(assumptions_of(module).make_formal()):
            return Linker(self.machine).link(module, *types)
