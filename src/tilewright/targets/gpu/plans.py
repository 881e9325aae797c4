"""Writes a module's launch plans in the form that `replay` runs."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.dtypes import Size, Spec
from tilewright.graph.const_eval import entries_of
from tilewright.ir import block
from tilewright.ir.control import MAX_ITERATIONS, endless_loop_message
from tilewright.ir.definition import decode
from tilewright.ir.functions import MAIN, functions, is_entry, is_routine, returned, updates
from tilewright.ir.locations import main_path
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.sizes import is_symbolic, larger
from tilewright.ir.types import spec_of
from tilewright.loops.affine import variables
from tilewright.loops.bufferize import leaf_callee
from tilewright.loops.kernel import FLOPS, FusedKernel
from tilewright.loops.launches import Launch, Region, control_of, plan_of
from tilewright.loops.nest import Nest, new_array
from tilewright.loops.placement import Callee
from tilewright.loops.policy import LoopPolicy
from tilewright.loops.sizes import in_example
from tilewright.targets.describe import facts_of, formula_text, in_example_specs, shapes_of
from tilewright.targets.gpu.image import FORMULA, Image, Kernel
from tilewright.targets.gpu.replay import ALIGNMENT


def _number(size: Size) -> Any:
    return {FORMULA: formula_text(size)} if is_symbolic(size) else size


class Planner:
    def __init__(self, module: ModuleOp, policy: LoopPolicy, build: Callable[[str, FusedKernel], func.FuncOp]) -> None:
        """``build`` gives the blocks of a kernel that the module lacks."""
        self._module, self._policy, self._build = module, policy, build
        self._named = {function.sym_name.data: function for function in functions(module)}
        #: Those that are launched, by name.
        self.kernels: dict[str, func.FuncOp] = {}
        self._copies: dict[object, str] = {}
        self._routines: dict[str, dict[str, Any]] = {}
        self._callees: dict[str, Callee] = {}
        self._flops: dict[str, Size] = {}
        self._constants, self._calls = list[bytes](), list[tuple[int, str]]()
        for function in filter(is_entry, functions(module)):
            self._callee(function.sym_name.data)

    def _callee(self, name: str) -> Callee:
        if name not in self._callees:
            function = self._named[name]
            if is_routine(function):
                control, names = control_of(function)
                routine, arena = self._control(name, control, names) if control else self._straight_line(function)
                self._routines[name] = routine | {"arena": _number(arena)}
                self._callees[name] = Callee(updates(function), arena)
            else:
                self._flops[name] = decode(function.attributes[FLOPS]) if FLOPS in function.attributes else 0
                self._callees[name] = leaf_callee(function, updates(function), self._policy)
        return self._callees[name]

    def _copy(self, region: Region) -> str:
        if (key := (region.size, region.dtype)) not in self._copies:
            source, result = (new_array((region.size,), region.dtype) for _ in range(2))
            kernel = FusedKernel([source], [Nest(result, source.at(*variables(source.shape)))], 1)
            name = self._copies[key] = f"copy_of_{len(self._copies)}"
            self._named[name] = self._build(name, kernel)
        return self._copies[key]

    def _step(self, launch: Launch, buffer: Callable[[int], int]) -> list[Any]:
        name = launch.callee or self._copy(launch.regions[0])
        regions = [[buffer(each.buffer), _number(each.offset), _number(each.bytes)] for each in launch.regions]
        if self._callee(name).arena_bytes is not None:
            return [name, regions]
        self.kernels.setdefault(name, self._named[name])
        self._calls.append((position := list(self.kernels).index(name), main_path(launch.location)))
        return [position, regions, len(self._calls) - 1]

    def _straight_line(self, function: func.FuncOp) -> tuple[dict[str, Any], Size]:
        plan = plan_of(function, self._callee)
        arena, first = len(function.args) + len(returned(function)), len(self._constants)
        self._constants += [values.tobytes() for values in plan.constants]
        steps = [self._step(each, lambda n: n if n <= arena else arena - n - first) for each in plan.launches]
        names = [each.callee for each in plan.launches]
        self._flops[function.sym_name.data] = sum(self._flops[name] for name in names if name)
        fallible = max((n + 1 for n, name in enumerate(names) if name and self._callees[name].may_fail), default=0)
        return {
            "steps": steps,
            "checked": fallible if updates(function) and fallible < len(steps) else 0,
        }, plan.arena_bytes

    def _control(self, name: str, op: Operation, names: list[str]) -> tuple[dict[str, Any], Size]:
        arena = ALIGNMENT + reduce(larger, (self._callee(each).arena_bytes or 0 for each in names))
        self._flops[name] = sum(self._flops[each] for each in names)
        if isinstance(op, scf.IndexSwitchOp):
            return {"branches": names, "cases": list(decode(op.cases))}, arena
        limit = decode(op.attributes[MAX_ITERATIONS]) if MAX_ITERATIONS in op.attributes else None
        checks = [endless_loop_message(op)] if limit else []
        return {"loop": names, "state": len(op.results), "limit": limit, "checks": checks}, arena

    def _sizes(self, function: func.FuncOp, _arguments: int) -> tuple[list[int], int]:
        arena = self._callees[function.sym_name.data].arena_bytes or 0
        return [in_example(spec_of(each).bytes) for each in returned(function)], in_example(arena)

    def image(self, arguments: list[Spec], results: list[Spec], code: list[Kernel]) -> Image:
        """The specs are those of the TTIR function, and the code is that of `kernels`."""
        kernels = [
            {"blocks": _number(decode(x.attributes[block.GRID])), "checks": block.messages_of(x)}
            for x in self.kernels.values()
        ]
        return Image(
            **vars(entries_of(self._module, in_example_specs(arguments), in_example_specs(results), self._sizes)),
            plan={"kernels": kernels, "routines": self._routines, "flops": _number(self._flops[MAIN])},
            code=code,
            kernels=list(map(facts_of, self.kernels.values())),
            constants=self._constants,
            calls=self._calls,
            updates=[[result, position] for result, position in updates(self._named[MAIN]).items()],
            shapes=shapes_of(arguments, results),
            sizes={name: each.example for name, each in in_force().ranges.items()},
        )
